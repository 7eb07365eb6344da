/* One NVMe/TCP connection of the host. */
#pragma once

#include "net/tls.h"
#include "nvme/transport.h"

#include <limits.h>

#define KW_HOST_TCP_HEADERS_SIZE (32 * KW_KIB)

/* How far a slot's command has come. */
struct kw_host_tcp_transfer {
	STAILQ_ENTRY(kw_host_tcp_transfer) link;
	uint64_t sent_at; /* Where in the stream its last PDU ends; UINT64_MAX while in line. */
	uint32_t moved;	  /* Data received, or put into PDUs. */
	uint32_t granted; /* Data that the target has asked for, or that the capsule carries. */
	uint16_t tag;
	bool capsule_built;
	bool corrupt;
};

/* What one system call sends: headers side by side in one buffer, and data where it lies. */
struct kw_host_tcp_batch {
	uint32_t first;
	uint32_t count;
	uint32_t headers_used;
	struct iovec iov[IOV_MAX];
	uint8_t headers[KW_HOST_TCP_HEADERS_SIZE];
};

/* All of this starts from zero on each connection. */
struct kw_host_tcp_stream {
	enum {
		KW_HOST_TCP_CLOSED,
		KW_HOST_TCP_CONNECTING,
		KW_HOST_TCP_SECURING,
		KW_HOST_TCP_GREETING,
		KW_HOST_TCP_OPEN,
	} state;
	struct kw_pdu_format format;
	uint32_t max_h2c_data;

	uint64_t built_bytes;
	uint64_t sent_bytes;
	/* The data of the last PDU, as far as the batch had no room for it. */
	struct kw_iov_cursor data;
	uint32_t data_left;
	uint32_t data_crc;

	struct kw_nvme_slot *receiving;
	bool receiving_ends_command;
	bool expects_large_data;
	struct kw_pdu_reader reader;
};

struct kw_host_tcp {
	struct kw_nvme_queue queue;
	struct kw_watch watch;
	struct kw_stream socket;
	struct kw_task send;
	STAILQ_HEAD(, kw_host_tcp_transfer) line;
	struct kw_host_tcp_stream stream;
	struct kw_host_tcp_batch batch;

	/* TLS */
	struct kw_tls_handshake handshake;
	struct kw_task read_on; /* For input that `socket` holds. */
	unsigned int psk_form;
	unsigned int psk_forms_tried; /* In this attempt to connect. */

	struct kw_host_tcp_transfer transfers[];
};

static inline struct kw_host_tcp *kw_host_tcp_of(struct kw_nvme_queue *queue)
{
	return KW_CONTAINER_OF(queue, struct kw_host_tcp, queue);
}

static inline struct kw_host_tcp_transfer *kw_host_tcp_transfer(struct kw_host_tcp *tcp,
								const struct kw_nvme_slot *slot)
{
	return &tcp->transfers[slot->cmd.cid & KW_NVME_SLOT_MASK];
}

/* Takes a negative errno from the socket. */
void kw_host_tcp_broken(struct kw_host_tcp *tcp, int error);

/* Leads to one of the two functions after it, or to the queue's failure. */
void kw_host_tcp_shake_hands(struct kw_host_tcp *tcp);
void kw_host_tcp_secured(struct kw_host_tcp *tcp);
void kw_host_tcp_dial_again(struct kw_host_tcp *tcp);

void kw_host_tcp_greet(struct kw_host_tcp *tcp);
void kw_host_tcp_submit(struct kw_nvme_queue *queue, struct kw_nvme_slot *slot);
void kw_host_tcp_get_in_line(struct kw_host_tcp *tcp, struct kw_host_tcp_transfer *transfer);
void kw_host_tcp_send(struct kw_task *task);

/* True if anything had arrived. */
bool kw_host_tcp_receive(struct kw_watch *watch);

/*
 * The target's side of NVMe/TCP. A connection's state is plain data, and an idle one holds no
 * buffer: PDUs are parsed in the reactor's scratch buffer, and answers are framed as they are sent.
 */
#pragma once

#include "net/peer_memory.h"
#include "nvmf/transport.h"

/* A data header padded to the largest alignment, a data digest, and a response with its digest. */
#define KW_TCP_FRAMING_MAX 160

struct kw_tcp_transport {
	struct kw_nvmf_transport core;
	bool folds_success;
	int priority;
	int ack_timeout_ms;
};

enum kw_slot_state {
	KW_SLOT_FREE,
	KW_SLOT_NEEDS_BUFFER,
	KW_SLOT_IN_CAPSULE, /* Its capsule's data is arriving. */
	KW_SLOT_SOLICITING, /* In the outbox, to send its R2T. */
	KW_SLOT_RECEIVING,
	KW_SLOT_EXECUTING,
	KW_SLOT_BORROWING, /* In the outbox, to be read as it is sent. */
	KW_SLOT_ANSWERING, /* In the outbox, or partly sent. */
};

/* One outstanding command. Its index is its transfer tag. */
struct kw_tcp_slot {
	STAILQ_ENTRY(kw_tcp_slot) link; /* In the outbox, or among the free slots. */
	enum kw_slot_state state : 8;
	enum kw_buffer_source source : 8;
	kw_status status;
	uint8_t waiting_since; /* For the host, as a round of the watchdog. */
	uint32_t received;
	uint32_t data_digest;
	struct iovec buffer;
	struct kw_req req;
	struct kw_buffer_waiter waiter;
};

STAILQ_HEAD(kw_slot_list, kw_tcp_slot);

/* The rest of a message that the socket took only a part of. */
struct kw_tcp_unsent {
	struct iovec iov[3];
	unsigned int next;
	unsigned int count;
	struct kw_tcp_slot *slot; /* Is finished when this has gone. NULL for an R2T. */
	uint8_t framing[KW_TCP_FRAMING_MAX];
};

struct kw_tcp_connection {
	struct kw_nvmf_queue queue;
	struct kw_watch watch;
	struct kw_stream stream;
	bool initialized;
	struct kw_pdu_format format;

	/* Receiving */
	struct kw_tcp_slot *arriving; /* Whose data the reader is in. */
	uint32_t open_transfers;
	uint32_t digest_errors;
	struct kw_pdu_reader reader;

	/* Sending */
	struct kw_slot_list outbox;
	struct kw_task flush;
	struct kw_tcp_unsent unsent;

	/* Slots */
	struct kw_tcp_slot *slots;
	struct kw_slot_list free_slots;
	uint32_t slots_touched;
	uint32_t slots_in_use;
	uint32_t capsule_limit;
	struct kw_peer_memory memory; /* Its `unsent` takes the rest of borrowed blocks. */

	/* TLS */
	struct kw_tls_handshake handshake;
	struct kw_task read_on; /* For input that the stream holds. */

	/* Live upgrades */
	struct kw_slot_list held;     /* Taken out of the pool's line by a pause. */
	struct kw_tcp_legacy *legacy; /* Between unpacking and resuming. */
	struct iovec inherited;	      /* Memory for the data that a predecessor's commands had. */
};

static inline struct kw_tcp_connection *kw_tcp_connection_of(struct kw_nvmf_queue *queue)
{
	return KW_CONTAINER_OF(queue, struct kw_tcp_connection, queue);
}

static inline const struct kw_tcp_transport *
kw_tcp_transport_of(const struct kw_nvmf_transport *core)
{
	return KW_CONTAINER_OF(core, struct kw_tcp_transport, core);
}

static inline bool kw_tcp_is_closed(const struct kw_tcp_connection *connection)
{
	return connection->queue.state == KW_QUEUE_CLOSED;
}

/* listen.c */

void *kw_tcp_target_listen(struct kw_nvmf_transport *transport, const union kw_address *address,
			   struct kw_error *err);
void *kw_tcp_target_listen_securely(struct kw_nvmf_transport *transport,
				    const union kw_address *address, struct kw_error *err);
void kw_tcp_target_unlisten(void *arg);

/* connection.c */

/* One that is not open yet. NULL for want of memory. */
struct kw_tcp_connection *kw_tcp_connection_create(struct kw_nvmf_transport *transport, int fd);
/* On the service reactor. Takes the descriptor if it succeeds; otherwise returns -errno. */
int kw_tcp_connection_open(struct kw_nvmf_transport *transport, int fd, bool secure,
			   const union kw_address *local, const union kw_address *peer);
/* For a failed send or receive. */
void kw_tcp_connection_lost(struct kw_tcp_connection *connection, int cause);

/* slots.c */

uint32_t kw_tcp_slot_limit(const struct kw_tcp_connection *connection);
/* False if there is no address space for them. */
bool kw_tcp_slots_create(struct kw_tcp_connection *connection);
/* Lets go of every slot that is not being executed. */
void kw_tcp_slots_abandon(struct kw_tcp_connection *connection);
/* NULL if the host has filled its queue already. */
struct kw_tcp_slot *kw_tcp_slot_take(struct kw_tcp_connection *connection);
void kw_tcp_slot_release(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot);
void kw_tcp_drop_data(struct kw_req *req);
/* Always succeeds, for a length up to the capsule limit. */
void kw_tcp_slot_take_capsule_buffer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot,
				     uint32_t length);
/* Finds a buffer for the command's data, now or later, and then reads or asks for that data. */
void kw_tcp_slot_transfer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot);
void kw_tcp_slot_execute(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot);

/* receive.c */

/* True if anything had arrived. */
bool kw_tcp_read(struct kw_watch *watch);
/* Takes on a command that has been parsed, and has no data in its capsule. */
void kw_tcp_slot_begin(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot);

/* send.c */

/* Puts the slot in the outbox, in one of the three states that belong there. */
void kw_tcp_post(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot,
		 enum kw_slot_state state);
void kw_tcp_answer(struct kw_tcp_connection *connection, struct kw_tcp_slot *slot,
		   kw_status status);
void kw_tcp_flush(struct kw_task *task);
/* Sends a PDU ahead of the outbox. False unless the socket took all of it. */
bool kw_tcp_send_now(struct kw_tcp_connection *connection, const void *pdu, size_t length);

/* pack.c and unpack.c */

json_t *kw_tcp_pack(struct kw_nvmf_queue *queue, struct kw_packing *packing);
struct kw_nvmf_queue *kw_tcp_unpack(struct kw_nvmf_transport *transport, const json_t *packed,
				    const struct kw_unpacking *unpacking);
/* On the reactor: takes on the commands that were unpacked. */
void kw_tcp_adopt_commands(struct kw_tcp_connection *connection);

/* The messages and steps of a hand-over, for the code that leads it. */
#pragma once

#include "handover/handover.h"

/* parcel.c */

#define KW_PARCEL_MAX_DESCRIPTORS (1U << 20)
#define KW_PARCEL_MAX_TEXT (256 * (size_t)KW_MIB)
#define KW_PARCEL_MAX_BYTES (4096 * (size_t)KW_MIB)

struct kw_parcel {
	json_t *content;
	int *descriptors;
	size_t descriptor_count;
	size_t descriptor_capacity;
	bool owns_descriptors; /* It was received. */
	char *bytes;
	size_t length;
	size_t capacity;
};

/* Leaves it empty. */
void kw_parcel_release(struct kw_parcel *parcel);

/* channel.c */

enum kw_message_kind {
	KW_MESSAGE_OFFER = 1,
	KW_MESSAGE_READY,
	KW_MESSAGE_STATE,
	KW_MESSAGE_COMMIT,
	KW_MESSAGE_FAILURE, /* From either side, in place of any other. */
};

/* A Unix stream socket between the two processes. */
struct kw_channel {
	int fd;
	const char *peer; /* What errors call it. */
	const atomic_bool *cancelled;
};

uint64_t kw_channel_now_us(void);
/* Fails unless the peer runs as our user. Gives its process ID. */
int kw_channel_check_peer(const struct kw_channel *channel, pid_t *pid, struct kw_error *err);
/* Returns once there is something to read, or the end. */
int kw_channel_wait(const struct kw_channel *channel, uint32_t timeout_ms, struct kw_error *err);
/* The same, with the time counted from `start_us`. */
int kw_channel_wait_from(const struct kw_channel *channel, uint64_t start_us, uint32_t timeout_ms,
			 struct kw_error *err);
/* With no parcel, the message arrives whole or not at all. */
int kw_channel_send(const struct kw_channel *channel, enum kw_message_kind kind,
		    const struct kw_parcel *parcel, uint32_t timeout_ms, struct kw_error *err);
/* With the control lock, which it releases while the peer reads, so that hosts can connect. */
int kw_channel_send_offer(const struct kw_channel *channel, const struct kw_parcel *parcel,
			  uint32_t timeout_ms, struct kw_error *err);
/* Tells the peer why we give up, if it can be told. */
void kw_channel_send_failure(const struct kw_channel *channel, const struct kw_error *cause);
/*
 * Release the parcel whether or not this succeeds. An empty message takes no memory: to miss a
 * commit that has been sent would leave both processes serving.
 */
int kw_channel_receive(const struct kw_channel *channel, enum kw_message_kind kind,
		       struct kw_parcel *parcel, uint32_t timeout_ms, struct kw_error *err);

/* descriptors.c */

/* Returns the references by name. */
json_t *kw_handover_offer_descriptors(struct kw_parcel *parcel, struct kw_error *err);
/* Lets them be claimed, until kw_handover_settle_descriptors(). */
void kw_handover_inherit_descriptors(json_t *references, struct kw_parcel *parcel);
/* Fails if any was not claimed: what it holds would be lost. */
int kw_handover_settle_descriptors(struct kw_error *err);

/* parts.c: each runs one step of every part, with the control lock. */

json_t *kw_parts_offer(struct kw_error *err);
int kw_parts_wind_down(struct kw_error *err);
int kw_parts_pause(struct kw_error *err);
json_t *kw_parts_pack(struct kw_parcel *parcel, struct kw_error *err);
/* A new reference to the list of those made since the offer. */
json_t *kw_parts_remarks(void);
void kw_parts_resume(void);
void kw_parts_let_go(pid_t successor);

/* Borrows `offers` until kw_parts_take_up(). */
int kw_parts_inherit(json_t *offers, struct kw_error *err);
int kw_parts_unpack(json_t *contents, struct kw_parcel *parcel, struct kw_error *err);
void kw_parts_start(void);
void kw_parts_take_up(void);

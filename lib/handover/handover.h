/*
 * What a module needs to take part in a live upgrade, in which a running daemon, the predecessor,
 * hands its work to a new one, the successor. lib/upgrade leads both through these steps:
 *
 *   predecessor                                      successor
 *   offer: configuration and kept descriptors   -->  makes the calls, claiming the descriptors
 *   wind down, pause, pack                      -->  unpack
 *   let go, exit                                <--  the commit message; then start, and take up
 *
 * Until the commit message the successor changes nothing that the two share, and the predecessor
 * can always resume. What is sent is a format: see KW_HANDOVER_VERSION.
 */
#pragma once

#include "util/util.h"

#include <jansson.h>
#include <sys/types.h>

/* A successor must read every earlier version. Raise it when an older one would misread ours. */
#define KW_HANDOVER_VERSION 1

/* Kept descriptors: those that the configuration's calls would otherwise open. Any thread. */

/* Names a descriptor that a successor must share. Returns 0 or -ENOMEM. */
int kw_handover_keep(int fd, const char *format, ...) KW_PRINTF(2);
/* close(), for a descriptor that may be kept. */
void kw_handover_close(int fd);
/* The predecessor's descriptor of that name, which is then the caller's to keep; or -1. */
int kw_handover_claim(const char *format, ...) KW_PRINTF(1);

/* True in a successor until it commits. */
bool kw_handover_is_inheriting(void);

/* Parcels: descriptors and bytes, to which a part's JSON refers. */

struct kw_parcel;

/* Each returns the reference, or NULL for want of memory. The descriptor stays the caller's. */
json_t *kw_parcel_put_descriptor(struct kw_parcel *parcel, int fd);
json_t *kw_parcel_put_bytes(struct kw_parcel *parcel, const void *bytes, size_t length);
/* -1 for a bad reference, or one that was taken already. */
int kw_parcel_take_descriptor(struct kw_parcel *parcel, const json_t *reference);
/* NULL for a bad reference. The bytes are not aligned, and last until the parts have started. */
const void *kw_parcel_bytes(const struct kw_parcel *parcel, const json_t *reference,
			    size_t *length);

/* Parts */

/* The predecessor's steps go down this list. The successor's, and `resume`, go up. */
enum kw_handover_rank {
	KW_RANK_LISTENERS,
	KW_RANK_FRONT_ENDS,
	KW_RANK_BDEVS,
	KW_RANK_BASE,
};

/*
 * Every step is optional, and runs with the control lock. A failure ends the upgrade. Only
 * `wind_down`, `pause`, `let_go` and `take_up` may release the lock to wait, and for a bounded
 * time. No client's call runs meanwhile.
 */
struct kw_handover_part {
	const char *name;
	enum kw_handover_rank rank;

	/* In the predecessor. The two that return JSON give `null` if there is nothing to say. */

	/* What the successor needs while it makes the calls. It may also refuse the upgrade. */
	json_t *(*offer)(struct kw_error *err);
	/* Closes and drains what cannot be handed over. The rest is still being served. */
	int (*wind_down)(struct kw_error *err);
	/* Hosts wait from here. Afterwards it has no I/O in a back end, and touches no socket. */
	int (*pause)(struct kw_error *err);
	json_t *(*pack)(struct kw_parcel *parcel, struct kw_error *err);
	/* Undoes those three, as far as they got, which may be nowhere. */
	void (*resume)(void);
	/* After the commit, and just before the exit: gives up what only one process can have. */
	void (*let_go)(pid_t successor);

	/* In the successor, which exits without any clean-up if it does not commit. */

	/* Not called if the predecessor packed nothing. Trusts nothing in `content`. */
	int (*unpack)(json_t *content, struct kw_parcel *parcel, struct kw_error *err);
	/* Ends the pause, so it is quick. */
	void (*start)(void);
	/* Once the predecessor has exited: opens what only one process can have. */
	void (*take_up)(void);

	TAILQ_ENTRY(kw_handover_part) link;
};

void kw_handover_register(struct kw_handover_part *part);

#define KW_HANDOVER_REGISTER(part)                                     \
	__attribute__((constructor)) static void register_##part(void) \
	{                                                              \
		kw_handover_register(&(part));                         \
	}

/* In a successor, until the parts have taken up: what the part of that name offered, or NULL. */
json_t *kw_handover_offered(const char *name);
/* In a predecessor: tells the operator, in both logs, what has to come back by reconnecting. */
void kw_handover_remark(const char *format, ...) KW_PRINTF(1);

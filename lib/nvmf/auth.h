/* Authentication of queues. Control code, unless a comment differs. */
#pragma once

#include "dhchap/dhchap.h"
#include "nvmf/ctrlr.h"

#define KW_NOT_AUTHENTICATED KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_AUTH_REQUIRED))

extern struct kw_dhchap_policy kw_auth_policy;
extern const struct kw_command kw_auth_send_command;
extern const struct kw_command kw_auth_receive_command;

/* Before a queue joins the controller: sets its `is_unproven`. False if too many are, already. */
bool kw_auth_prepare(struct kw_nvmf_queue *queue, const struct kw_nvmf_ctrlr *ctrlr);
/* After a Connect, so that a peer without a key cannot keep out every host that has one. */
void kw_auth_make_room(void);
/* Undoes that, and frees what the queue's transactions have left. */
void kw_auth_forget(struct kw_nvmf_queue *queue);
/* Adds to the queue's entry in nvmf_subsystem_get_qpairs. */
void kw_auth_describe(const struct kw_nvmf_queue *queue, json_t *entry);
/* Whether a transaction has begun and not succeeded. Such a one cannot be handed over. */
bool kw_auth_is_unfinished(const struct kw_nvmf_queue *queue);

/* What a successor needs to know of a queue that has no such transaction. */
struct kw_auth_outcome {
	bool is_unproven;
	uint8_t hash; /* 0 if it never authenticated. */
	uint8_t group;
};

struct kw_auth_outcome kw_auth_outcome_of(const struct kw_nvmf_queue *queue);
/* False for want of memory. */
bool kw_auth_inherit(struct kw_nvmf_queue *queue, const struct kw_auth_outcome *outcome);

/* queue.c: on the queue's reactor */

/* Lets it run nothing but authentication, and closes it unless it is admitted in time. */
void kw_queue_confine(struct kw_nvmf_queue *queue, uint32_t limit_ms);
/* While control code waits. */
void kw_queue_admit(struct kw_nvmf_queue *queue);

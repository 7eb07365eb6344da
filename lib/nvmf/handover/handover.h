/* What the files of the target's part in a live upgrade share. Control code, unless noted. */
#pragma once

#include "nvmf/ctrlr.h"
#include "nvmf/handover/packing.h"

/* part.c */

/* In a successor, from `unpack` until `start`. After a failure, the last may be incomplete. */
extern struct kw_queue_list kw_inherited_queues;

/* pause.c */

/* When the pause began. */
extern uint64_t kw_paused_at_ticks;

/* Calls the function on each reactor, the service reactor too, with each queue that is open. */
void kw_visit_queues(void (*visit)(struct kw_nvmf_queue *queue, void *arg), void *arg);
/* On its reactor, and all may be repeated. */
void kw_queue_pause(struct kw_nvmf_queue *queue);
/* Whether it is paused, and nothing that it has begun can still change a disk or its own state. */
bool kw_queue_is_at_rest(struct kw_nvmf_queue *queue);
void kw_queue_resume(struct kw_nvmf_queue *queue);

/* target_format.c: all but controllers and queues. */

void kw_target_pack(struct kw_packing *packing, json_t *content);
/* After the controllers, whom it tells of each namespace that is not as it was. */
int kw_target_unpack(const struct kw_unpacking *unpacking, const json_t *content);

/* ctrlr_format.c */

/* Its queues are at rest, so their reactors leave it alone. */
json_t *kw_ctrlr_pack(struct kw_packing *packing, const struct kw_nvmf_ctrlr *ctrlr);
/* Returns one without queues, or NULL. */
struct kw_nvmf_ctrlr *kw_ctrlr_unpack(const struct kw_unpacking *unpacking, const json_t *packed);
/* kw_ctrlr_find() for those, in a time that suits a pause, until they are forgotten. */
struct kw_nvmf_ctrlr *kw_ctrlr_find_unpacked(struct kw_subsystem *subsystem, uint16_t cntlid);
void kw_ctrlr_forget_unpacked(void);

/* queue_format.c */

extern const struct kw_field kw_traffic_fields[];

/* On its reactor, while control code waits. */
json_t *kw_queue_pack(struct kw_packing *packing, struct kw_nvmf_queue *queue);
/* Returns one that is paused, has its group and its controller, and is not open; or NULL. */
struct kw_nvmf_queue *kw_queue_unpack(const struct kw_unpacking *unpacking, const json_t *packed);
/* A time, as what was left of it when the pause began. 0 is none. */
void kw_put_time_limit(struct kw_packing *packing, json_t *object, const char *name,
		       uint64_t ticks);
int kw_get_time_limit(const struct kw_unpacking *unpacking, const json_t *object, const char *name,
		      uint64_t *ticks);

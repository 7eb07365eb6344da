/*
 * A controller across a live upgrade. The successor attaches it dormant and gives it what the
 * predecessor knew, so its first connection is a reconnect, with the same checks of every disk.
 */
#pragma once

#include "nvme/nvme.h"

/* In the predecessor */

/* With the namespaces that are in use, in order of ID. NULL for want of memory. */
json_t *kw_nvme_bequeath(struct kw_nvme_ctrlr *ctrlr, const struct kw_nvme_ns *list, size_t count);
/* For how long the target may still run a write that it never answered. */
uint64_t kw_nvme_fence_ms(struct kw_nvme_ctrlr *ctrlr);
/* Before a detach: its queues are idle, and will not be closed. */
void kw_nvme_skip_drain(struct kw_nvme_ctrlr *ctrlr);

/* In the successor, with the control lock */

/* While it is dormant, and has no queues. */
int kw_nvme_inherit(struct kw_nvme_ctrlr *ctrlr, json_t *heritage, struct kw_error *err);
/* While it is dormant. Its queues send nothing for that long. */
void kw_nvme_inherit_fence(struct kw_nvme_ctrlr *ctrlr, uint64_t fence_ms);
/*
 * Starts connecting, or cuts short the wait for the next attempt. Blocks to open a drive, which is
 * given up if that fails.
 */
void kw_nvme_wake(struct kw_nvme_ctrlr *ctrlr);

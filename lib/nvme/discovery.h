/* Following a discovery log. A watch has a thread of its own, so no peer can delay control code. */
#pragma once

#include "nvme/nvme.h"

#include <string.h>

#define KW_NVME_WATCH_RECORDS_MAX 1024

/* A log entry that is well-formed, and that the transport we came by reaches. */
struct kw_nvme_entry {
	struct kw_transport_id id; /* With a numeric address, in one spelling. */
	bool is_referral;	   /* To another discovery service. */
	bool needs_tls;
};

static inline bool kw_nvme_same_place(const struct kw_transport_id *a,
				      const struct kw_transport_id *b)
{
	return strcmp(a->subnqn, b->subnqn) == 0 && strcmp(a->trsvcid, b->trsvcid) == 0 &&
	       strcmp(a->traddr, b->traddr) == 0;
}

/* What a watch knows. It needs the control lock. */
struct kw_nvme_listing {
	struct kw_nvme_entry *entries; /* The last whole log, which an outage leaves as it is. */
	int count;
	uint64_t version; /* Rises when any of this may have changed; 0 until the first try ends. */
	bool was_read;
	char failure[256]; /* Of the last try; empty if that succeeded. */
};

struct kw_nvme_watch;

/* With the control lock. `options->id` has a numeric address. */
struct kw_nvme_watch *kw_nvme_watch_start(const struct kw_nvme_options *options,
					  struct kw_error *err);
const struct kw_nvme_listing *kw_nvme_watch_listing(const struct kw_nvme_watch *watch);
/* Before the lock is first released: the log as another process last read it. Steals `entries`. */
void kw_nvme_watch_inherit(struct kw_nvme_watch *watch, struct kw_nvme_entry *entries, int count);
/* Does not wait. Free the watch once it has ended, which takes a bounded time. */
void kw_nvme_watch_stop(struct kw_nvme_watch *watch);
bool kw_nvme_watch_has_ended(const struct kw_nvme_watch *watch);
void kw_nvme_watch_free(struct kw_nvme_watch *watch);

/*
 * Reads one generation of the log, without the control lock, for the caller to free(). Returns how
 * many entries it kept, or -1.
 */
int kw_nvme_read_entries(struct kw_nvme_ctrlr *ctrlr, uint32_t most_records,
			 struct kw_nvme_entry **list, struct kw_error *err);

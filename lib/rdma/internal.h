/* What the files of this folder share. */
#pragma once

#include "rdma/rdma.h"

/* A descriptor that the service reactor watches, and control code reads. */
struct kw_rdma_source {
	int fd;
	void (*read)(struct kw_rdma_source *source);
	TAILQ_ENTRY(kw_rdma_source) link;
	struct kw_watch watch;
	int start_result;
};

/* Makes the descriptor non-blocking. Returns 0 or -errno. */
int kw_rdma_source_start(struct kw_rdma_source *source);
/* Not from inside any source's `read`. */
void kw_rdma_source_stop(struct kw_rdma_source *source);

/* Has the users tend to their devices, and lets go of the devices that are gone and unused. */
void kw_rdma_tend_soon(void);

/* Notes which devices have come and gone. Returns how many there are. */
unsigned int kw_rdma_scan_devices(void);
/* Lets go of the unused devices that are gone, or of all unused ones. */
void kw_rdma_sweep_devices(bool all);
void kw_rdma_note_removal(const struct ibv_context *verbs);

/* Finding the namespaces to measure. */
#pragma once

#include "options.h"

struct perf_device {
	struct kw_nvme_ctrlr *ctrlr;
	struct kw_nvme_ns ns;
	struct kw_transport_id id;
	uint32_t command_size; /* An I/O is split into commands of at most this many bytes. */
	char name[NVMF_TRADDR_SIZE + KW_NQN_MAX + 80];
};

struct perf_devices {
	struct kw_nvme_ctrlr **ctrlrs;
	unsigned int ctrlr_count;
	struct perf_device *list;
	unsigned int count;
};

/* Finds at least one device, or fails. Detach in either case. */
int perf_devices_attach(struct perf_devices *devices, const struct perf_options *options,
			struct kw_error *err);
void perf_devices_detach(struct perf_devices *devices);

/* True for two paths to one namespace. */
bool perf_same_disk(const struct perf_device *a, const struct perf_device *b);

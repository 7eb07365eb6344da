#include "devices.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COMMAND_BLOCKS_MAX 65536U

static const char *why_unsuitable(const struct kw_nvme_ns *ns, const struct perf_options *options)
{
	if (ns->unusable)
		return ns->unusable;
	if (options->io_size % ns->block_size != 0)
		return "-o is not a multiple of its block size";
	if (options->io_size / ns->block_size > ns->block_count)
		return "it is smaller than -o";
	if (ns->read_only && options->read_percent < 100)
		return "it is read-only, and the pattern writes";
	return NULL;
}

static int add_device(struct perf_devices *devices, const struct perf_options *options,
		      struct kw_nvme_ctrlr *ctrlr, const struct kw_nvme_ns *ns,
		      struct kw_error *err)
{
	struct kw_nvme_ctrlr_info info;

	kw_nvme_describe(ctrlr, &info);
	struct perf_device device = {.ctrlr = ctrlr, .ns = *ns, .id = info.id};
	if (kw_nvme_is_drive(&info.id))
		snprintf(device.name, sizeof(device.name), "PCIE (%s) NSID %u", info.id.traddr,
			 ns->nsid);
	else
		snprintf(device.name, sizeof(device.name), "%s (addr:%s subnqn:%s) NSID %u",
			 info.id.trtype, info.id.traddr, info.id.subnqn, ns->nsid);

	const char *reason = why_unsuitable(ns, options);
	if (reason) {
		kw_log(KW_LOG_WARNING, "skipping %s, with blocks of %u bytes: %s", device.name,
		       ns->block_size, reason);
		return 0;
	}
	device.command_size =
		KW_MIN(info.max_transfer / ns->block_size, COMMAND_BLOCKS_MAX) * ns->block_size;
	if ((uint64_t)info.queue_size * options->queue_count < options->depth)
		kw_log(KW_LOG_WARNING,
		       "%s: a queue holds %u commands, so some of -q %u will wait in the host; "
		       "raise -P to send them all",
		       device.name, info.queue_size, options->depth);

	struct perf_device *list = reallocarray(devices->list, devices->count + 1, sizeof(*list));
	if (!list)
		return kw_fail(err, -ENOMEM, "out of memory");
	devices->list = list;
	list[devices->count++] = device;
	return 0;
}

/* `only_nsid` is 0 for every namespace. */
static int attach(struct perf_devices *devices, const struct perf_options *options,
		  const struct kw_nvme_options *controller, uint32_t only_nsid,
		  struct kw_error *err)
{
	struct kw_nvme_ctrlr **ctrlrs = reallocarray(devices->ctrlrs, devices->ctrlr_count + 1,
						     sizeof(struct kw_nvme_ctrlr *));
	if (!ctrlrs)
		return kw_fail(err, -ENOMEM, "out of memory");
	devices->ctrlrs = ctrlrs;

	struct kw_nvme_ctrlr *ctrlr = kw_nvme_attach(controller, err);
	if (!ctrlr)
		return -1;
	ctrlrs[devices->ctrlr_count++] = ctrlr;

	struct kw_nvme_ns *namespaces;
	int count = kw_nvme_namespaces(ctrlr, &namespaces, err);
	if (count < 0)
		return -1;

	int result = 0;
	for (int i = 0; i < count && result == 0; i++) {
		if (!only_nsid || namespaces[i].nsid == only_nsid)
			result = add_device(devices, options, ctrlr, &namespaces[i], err);
	}
	free(namespaces);
	return result;
}

static int attach_id(struct perf_devices *devices, const struct perf_options *options,
		     const struct kw_transport_id *id, struct kw_error *err)
{
	struct kw_nvme_options controller = options->controller;
	uint32_t only_nsid = strtoul(id->ns, NULL, 10);

	controller.id = *id;
	if (kw_nvme_is_drive(id) ||
	    (id->subnqn[0] && strcmp(id->subnqn, NVME_DISC_SUBSYS_NAME) != 0))
		return attach(devices, options, &controller, only_nsid, err);

	struct kw_transport_id *found;
	int count = kw_nvme_discover(&controller, &found, err);
	if (count < 0)
		return -1;

	int result = 0;
	for (int i = 0; i < count && result == 0; i++) {
		controller.id = found[i];
		result = attach(devices, options, &controller, only_nsid, err);
	}
	free(found);
	return result;
}

int perf_devices_attach(struct perf_devices *devices, const struct perf_options *options,
			struct kw_error *err)
{
	for (unsigned int i = 0; i < options->id_count; i++) {
		const struct kw_transport_id *id = &options->ids[i];
		unsigned int before = devices->count;

		if (attach_id(devices, options, id, err) < 0)
			return -1;
		if (devices->count == before && kw_nvme_is_drive(id))
			return kw_fail(
				err, -ENODEV,
				"drive %s has no namespace that suits the run; check ns and -o",
				id->traddr);
		if (devices->count == before)
			return kw_fail(
				err, -ENODEV,
				"%s port %s offers this host no namespace that suits the run; "
				"check subnqn, ns, hostnqn and -o",
				id->traddr, id->trsvcid);
	}
	return 0;
}

void perf_devices_detach(struct perf_devices *devices)
{
	for (unsigned int i = 0; i < devices->ctrlr_count; i++)
		kw_nvme_detach(devices->ctrlrs[i]);
	free(devices->ctrlrs);
	free(devices->list);
}

bool perf_same_disk(const struct perf_device *a, const struct perf_device *b)
{
	static const uint8_t no_uuid[sizeof(a->ns.uuid)];

	if (memcmp(a->ns.uuid, b->ns.uuid, sizeof(no_uuid)) != 0)
		return false;
	/* A drive is attached only once, and may have no identifiers. */
	if (kw_nvme_is_drive(&a->id) && memcmp(a->ns.uuid, no_uuid, sizeof(no_uuid)) == 0)
		return a->ctrlr == b->ctrlr && a->ns.nsid == b->ns.nsid;
	return memcmp(a->ns.uuid, no_uuid, sizeof(no_uuid)) != 0 ||
	       (a->ns.nsid == b->ns.nsid && strcmp(a->id.subnqn, b->id.subnqn) == 0);
}

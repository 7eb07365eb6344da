/* Devices as they come and go, and each role's protection domain on one. */
#include "rdma/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

struct domain {
	struct kw_rdma_domain shared;
	struct device *device;
	unsigned int users;
	int access;
};

struct device {
	struct ibv_context *verbs;
	struct ibv_context **hold; /* librdmacm keeps `verbs` open until this list is freed. */
	char name[IBV_SYSFS_NAME_MAX];
	atomic_bool is_gone;
	struct kw_rdma_source events;
	struct domain domains[2]; /* By role. */
	TAILQ_ENTRY(device) link;
};

static TAILQ_HEAD(, device) devices = TAILQ_HEAD_INITIALIZER(devices);

int kw_rdma_fail(struct kw_error *err, int cause, const char *device, const char *what)
{
	struct rlimit limit;

	if ((cause == ENOMEM || cause == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
	    limit.rlim_cur != RLIM_INFINITY)
		return kw_fail(
			err, -cause,
			"%s cannot %s: %s. This process may lock only %ju KiB of memory; raise "
			"that with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
			device, what, kw_strerror(cause), (uintmax_t)limit.rlim_cur / KW_KIB);
	return kw_fail(err, -cause, "%s cannot %s: %s", device, what, kw_strerror(cause));
}

/* Coming and going */

static struct device *find_device(const struct ibv_context *verbs)
{
	struct device *device;

	TAILQ_FOREACH(device, &devices, link) {
		if (device->verbs == verbs)
			break;
	}
	return device;
}

static void mark_gone(struct device *device)
{
	if (device->is_gone)
		return;
	device->is_gone = true;
	kw_log(KW_LOG_WARNING, "The RDMA device %s is gone", device->name);
	kw_rdma_tend_soon();
}

void kw_rdma_note_removal(const struct ibv_context *verbs)
{
	struct device *device = find_device(verbs);

	if (device)
		mark_gone(device);
}

static bool concerns_a_queue_pair(enum ibv_event_type type)
{
	return type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
	       type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

static void read_events(struct kw_rdma_source *source)
{
	struct device *device = KW_CONTAINER_OF(source, struct device, events);
	struct ibv_async_event event;

	while (ibv_get_async_event(device->verbs, &event) == 0) {
		enum ibv_event_type type = event.event_type;
		struct kw_rdma_endpoint *endpoint =
			concerns_a_queue_pair(type) ? event.element.qp->qp_context : NULL;

		ibv_ack_async_event(&event);
		if (endpoint && endpoint->on_qp_event)
			endpoint->on_qp_event(endpoint, type);
		else if (type == IBV_EVENT_DEVICE_FATAL)
			mark_gone(device);
		else if (type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_SRQ_ERR ||
			 type == IBV_EVENT_PORT_ERR)
			kw_log(KW_LOG_WARNING, "The RDMA device %s reports: %s", device->name,
			       ibv_event_type_str(type));
	}
}

static void add_device(const struct ibv_device *wanted)
{
	struct device *device = calloc(1, sizeof(*device));

	if (!device)
		return;
	device->hold = rdma_get_devices(NULL);
	for (struct ibv_context **verbs = device->hold; verbs && *verbs; verbs++) {
		if ((*verbs)->device != wanted)
			continue;
		device->verbs = *verbs;
		device->events =
			(struct kw_rdma_source){.fd = (*verbs)->async_fd, .read = read_events};
		snprintf(device->name, sizeof(device->name), "%s", wanted->name);
		if (kw_rdma_source_start(&device->events) < 0)
			break;
		TAILQ_INSERT_TAIL(&devices, device, link);
		return;
	}
	if (device->hold)
		rdma_free_devices(device->hold);
	free(device);
}

static bool is_listed(struct ibv_device *const *list, const struct ibv_device *wanted)
{
	while (*list && *list != wanted)
		list++;
	return *list != NULL;
}

static bool is_known(const struct ibv_device *wanted)
{
	const struct device *device;

	TAILQ_FOREACH(device, &devices, link) {
		if (device->verbs->device == wanted)
			return true;
	}
	return false;
}

unsigned int kw_rdma_scan_devices(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct device *device;
	unsigned int count = 0;

	for (struct ibv_device **each = list; each && *each; each++) {
		if (!is_known(*each))
			add_device(*each);
	}
	TAILQ_FOREACH(device, &devices, link) {
		/* A list that could not be had, as when descriptors run out, proves nothing. */
		if (list && !is_listed(list, device->verbs->device))
			mark_gone(device);
		count += !device->is_gone;
	}
	if (list)
		ibv_free_device_list(list);
	return count;
}

/*
 * With some drivers the kernel cannot finish a removal while the device is open, and librdmacm
 * never closes the last one. So its descriptors are replaced, which is safe for that later close.
 */
static void cut_off(const struct ibv_context *verbs)
{
	int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);

	if (nothing < 0)
		return;
	dup3(nothing, verbs->async_fd, O_CLOEXEC);
	dup3(nothing, verbs->cmd_fd, O_CLOEXEC);
	close(nothing);
}

void kw_rdma_sweep_devices(bool all)
{
	struct device *device;
	struct device *next;

	TAILQ_FOREACH_SAFE(device, &devices, link, next) {
		if (device->domains[KW_RDMA_TARGET].users > 0 ||
		    device->domains[KW_RDMA_HOST].users > 0 || !(all || device->is_gone))
			continue;
		TAILQ_REMOVE(&devices, device, link);
		kw_rdma_source_stop(&device->events);
		if (device->is_gone)
			cut_off(device->verbs);
		rdma_free_devices(device->hold);
		free(device);
	}
}

/* Domains */

static struct domain *domain_of(const struct kw_rdma_domain *shared)
{
	return KW_CONTAINER_OF(shared, struct domain, shared);
}

static int register_region(struct kw_dma_subscriber *subscriber, void *start, size_t size,
			   uintptr_t *mapping, struct kw_error *err)
{
	const struct domain *domain = KW_CONTAINER_OF(subscriber, struct domain, shared.memory);
	struct ibv_mr *region = ibv_reg_mr(domain->shared.pd, start, size, domain->access);

	*mapping = (uintptr_t)region;
	/* A device that is leaving must not keep memory from the others. */
	if (region || domain->device->is_gone)
		return 0;
	return kw_rdma_fail(err, errno, domain->shared.name, "register memory");
}

static void deregister_region(struct kw_dma_subscriber *subscriber, void *start, size_t size,
			      uintptr_t mapping)
{
	if (mapping)
		ibv_dereg_mr((struct ibv_mr *)mapping);
}

static int node_of(const struct ibv_device *device)
{
	char path[IBV_SYSFS_PATH_MAX + 32];
	char text[16];

	snprintf(path, sizeof(path), "%s/device/numa_node", device->ibdev_path);
	return kw_read_first_line(path, text, sizeof(text)) ? (int)strtol(text, NULL, 10)
							    : KW_ANY_NODE;
}

static int access_for(enum kw_rdma_role role, bool is_iwarp)
{
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;

	if (role == KW_RDMA_HOST)
		return access | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	/* On iWARP the answer to an RDMA READ arrives as a remote write. */
	return is_iwarp ? access | IBV_ACCESS_REMOTE_WRITE : access;
}

static int open_domain(struct device *device, enum kw_rdma_role role, struct kw_error *err)
{
	struct domain *domain = &device->domains[role];
	struct kw_rdma_domain *shared = &domain->shared;

	*shared = (struct kw_rdma_domain){
		.name = device->name,
		.verbs = device->verbs,
		.is_iwarp = device->verbs->device->transport_type == IBV_TRANSPORT_IWARP,
		.node = node_of(device->verbs->device),
		.memory = {.map = register_region, .unmap = deregister_region},
	};
	domain->device = device;
	domain->access = access_for(role, shared->is_iwarp);
	int result = ibv_query_device(device->verbs, &shared->limits);

	if (result != 0)
		return kw_rdma_fail(err, result, device->name, "report its limits");
	shared->can_invalidate = shared->limits.device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS;
	shared->pd = ibv_alloc_pd(device->verbs);
	if (!shared->pd)
		return kw_rdma_fail(err, errno, device->name, "create a protection domain");
	if (kw_dma_subscribe(&shared->memory, err) == 0)
		return 0;
	ibv_dealloc_pd(shared->pd);
	return -1;
}

struct kw_rdma_domain *kw_rdma_domain_get(struct ibv_context *verbs, enum kw_rdma_role role,
					  struct kw_error *err)
{
	if (!find_device(verbs))
		kw_rdma_scan_devices();
	struct device *device = find_device(verbs);

	if (!device || device->is_gone) {
		kw_error_set(err, -ENODEV, "the RDMA device %s is gone", verbs->device->name);
		return NULL;
	}
	struct domain *domain = &device->domains[role];

	if (domain->users == 0 && open_domain(device, role, err) < 0)
		return NULL;
	domain->users++;
	return &domain->shared;
}

void kw_rdma_domain_put(struct kw_rdma_domain *shared)
{
	struct domain *domain = domain_of(shared);

	if (--domain->users > 0)
		return;
	kw_dma_unsubscribe(&shared->memory);
	ibv_dealloc_pd(shared->pd);
	if (domain->device->is_gone)
		kw_rdma_tend_soon();
}

bool kw_rdma_domain_is_gone(const struct kw_rdma_domain *shared)
{
	return domain_of(shared)->device->is_gone;
}

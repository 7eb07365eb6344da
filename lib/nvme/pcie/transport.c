/* A link's beginning and end, and the drive's, as the reactors see them. */
#include "nvme/pcie/pcie.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* Its PRPs fit in one page, and every queue can afford to bounce it. */
#define TRANSFER_MAX KW_MIB

struct pcie_queue {
	struct kw_nvme_queue queue;
	struct kw_pcie_link *link;
};

static struct pcie_queue *pcie_queue_of(struct kw_nvme_queue *queue)
{
	return KW_CONTAINER_OF(queue, struct pcie_queue, queue);
}

/* The drive */

/* Scripts pass the fields of a fabric along, and they mean nothing here. */
static int resolve(struct kw_transport_id *id, struct kw_nvme_route *route, struct kw_error *err)
{
	char address[KW_PCI_ADDRESS_SIZE];

	if (!id->traddr[0])
		return kw_fail(err, -EINVAL,
			       "traddr is missing; give the drive's address, such as 0000:17:00.0");
	if (kw_pci_parse_address(id->traddr, address, err) < 0)
		return -1;
	*id = (struct kw_transport_id){0};
	snprintf(id->traddr, sizeof(id->traddr), "%s", address);
	return 0;
}

static void recalled(struct kw_watch *watch, uint32_t events)
{
	struct kw_pcie_drive *drive = KW_CONTAINER_OF(watch, struct kw_pcie_drive, recall);

	kw_nvme_ctrlr_lost(drive->ctrlr, "the kernel has asked for it back");
}

static int watch_for_recall(struct kw_pcie_drive *drive)
{
	drive->recall.ready = recalled;
	return drive->recall.started
		       ? 0
		       : kw_watch_start(&drive->recall, drive->device->recall_fd, EPOLLIN);
}

static bool close_drive(struct kw_pcie_drive *drive)
{
	kw_watch_stop(&drive->recall);
	kw_pcie_drive_close(drive);
	return drive->is_closed;
}

/* Links */

static void answered(struct kw_task *task)
{
	struct kw_pcie_link *link = KW_CONTAINER_OF(task, struct kw_pcie_link, answered);

	if (link->is_retired)
		return;
	if (link->drive_is_lost) {
		kw_nvme_ctrlr_lost(link->queue->ctrlr, link->failure.message);
	} else if (link->failure.code) {
		kw_nvme_queue_fail(link->queue, KW_ENDED_BY_US, "%s", link->failure.message);
	} else {
		kw_pcie_link_open(link);
		kw_nvme_queue_ready(link->queue);
	}
}

static void dead(struct kw_task *task)
{
	struct kw_pcie_link *link = KW_CONTAINER_OF(task, struct kw_pcie_link, dead);
	struct kw_nvme_queue *queue = link->queue;

	pcie_queue_of(queue)->link = NULL;
	kw_control_post(&link->free);
	kw_nvme_queue_disconnected(queue);
}

static void free_link(struct kw_task *task)
{
	struct kw_pcie_link *link = KW_CONTAINER_OF(task, struct kw_pcie_link, free);

	kw_dma_free(link->memory, link->memory_size);
	free(link);
}

static void connect_link(struct kw_nvme_queue *queue)
{
	int error = queue->is_admin ? watch_for_recall(queue->route->drive) : 0;
	struct kw_pcie_link *link = NULL;
	size_t slot_size = sizeof(*link->transfers) + sizeof(*link->aborts);

	if (error == 0)
		link = kw_lines_alloc(sizeof(*link) + queue->capacity * slot_size);
	if (!link) {
		kw_nvme_queue_fail(queue, KW_ENDED_BY_US, "cannot make a queue: %s",
				   kw_strerror(error ? error : ENOMEM));
		return;
	}
	link->queue = queue;
	link->drive = queue->route->drive;
	link->reactor = kw_this_reactor();
	link->session = queue->session;
	link->qid = queue->qid;
	link->aborts = (uint16_t *)&link->transfers[queue->capacity];
	link->answered.run = answered;
	link->dead.run = dead;
	link->free.run = free_link;
	pcie_queue_of(queue)->link = link;
	kw_pcie_want(link);
}

static bool disconnect_link(struct kw_nvme_queue *queue, bool discard)
{
	struct kw_pcie_link *link = pcie_queue_of(queue)->link;

	if (link) {
		link->awaits_reset = queue->spent_epoch == queue->session.epoch;
		kw_pcie_link_close(link);
		kw_pcie_retire(link);
	}
	return !link;
}

static void submit(struct kw_nvme_queue *queue, struct kw_nvme_slot *slot)
{
	kw_pcie_link_submit(pcie_queue_of(queue)->link, slot);
}

static void abort_command(struct kw_nvme_queue *queue, const struct kw_nvme_slot *slot)
{
	struct kw_pcie_link *link = pcie_queue_of(queue)->link;

	if (link->transfers[slot->cmd.cid & KW_NVME_SLOT_MASK].at_drive)
		kw_pcie_want_abort(link, slot->cmd.cid);
}

static struct kw_nvme_queue *create(uint16_t capacity)
{
	struct pcie_queue *queue = kw_lines_alloc(sizeof(*queue));

	return queue ? &queue->queue : NULL;
}

static void destroy(struct kw_nvme_queue *queue)
{
	free(pcie_queue_of(queue));
}

static const struct kw_nvme_drive_ops drive_ops = {
	.open = kw_pcie_drive_open,
	.close = close_drive,
	.free = kw_pcie_drive_free,
	.abort = abort_command,
};

const struct kw_nvme_transport kw_nvme_pcie = {
	.name = "PCIe",
	.max_transfer = TRANSFER_MAX,
	.drive = &drive_ops,
	.resolve = resolve,
	.create = create,
	.destroy = destroy,
	.connect = connect_link,
	.disconnect = disconnect_link,
	.submit = submit,
};

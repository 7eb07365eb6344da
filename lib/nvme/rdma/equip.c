/* What a link needs of its device, within the device's limits. Control code. */
#include "nvme/rdma/rdma.h"

#include <errno.h>
#include <stdlib.h>

#define IO_BOUNCE_MIN (512 * KW_KIB)
/* Sends are reaped late, so there is room for two for each command. */
#define SENDS_PER_RECEIVE 2
/* Room for several queues, since not every device can enlarge a completion queue. */
#define FIRST_CQ_SIZE 8192U

static LIST_HEAD(, kw_host_lane) lanes;

/* When a queue pair fails, even unsignalled work completes. */
static uint32_t cq_entries(const struct kw_host_link *link)
{
	return link->send_limit + link->receive_count;
}

static uint32_t cq_limit(const struct kw_host_link *link)
{
	uint32_t wanted = link->queue->options->rdma.max_cq_size;

	return KW_MIN(wanted ? wanted : UINT32_MAX, (uint32_t)link->domain->limits.max_cqe);
}

static int choose_sizes(struct kw_host_link *link, struct kw_error *err)
{
	const struct ibv_device_attr *limits = &link->domain->limits;
	const struct kw_nvme_session *session = &link->session;
	uint32_t most =
		KW_MIN((uint32_t)limits->max_qp_wr, cq_limit(link) / (1 + SENDS_PER_RECEIVE));

	if (most <= KW_NVME_DEPTH_MIN)
		return kw_fail(err, -EINVAL,
			       "%s allows %d work requests and %u completions on a queue, which is "
			       "too few; check rdma_max_cq_size",
			       link->domain->name, limits->max_qp_wr, cq_limit(link));
	link->receive_count = KW_MIN(session->depth + 1U, most);
	link->depth = link->receive_count - 1;
	link->send_limit = KW_MIN(SENDS_PER_RECEIVE * link->receive_count, limits->max_qp_wr);
	if (limits->max_sge >= 2 && (session->sgl_support & NVME_CTRL_SGLS_OFFSET))
		link->capsule_data = session->capsule_data;
	return 0;
}

static struct kw_host_lane *create_lane(const struct kw_host_link *link, struct kw_error *err)
{
	struct kw_host_lane *lane = kw_lines_alloc(sizeof(*lane));
	uint32_t size =
		KW_MIN(KW_MAX(link->qid ? FIRST_CQ_SIZE : FIRST_CQ_SIZE / 4, cq_entries(link)),
		       cq_limit(link));

	if (!lane) {
		kw_error_set(err, -ENOMEM, "no memory for a completion queue");
		return NULL;
	}
	if (kw_rdma_cq_create(&lane->cq, link->domain, size, err) < 0) {
		free(lane);
		return NULL;
	}
	lane->cq.most = cq_limit(link);
	lane->cq.reserved = cq_entries(link);
	lane->reactor_id = link->reactor_id;
	LIST_INSERT_HEAD(&lanes, lane, entry);
	return lane;
}

/* A reactor gets a second lane on a device only when its first cannot grow. */
static int enter_lane(struct kw_host_link *link, struct kw_error *err)
{
	struct kw_host_lane *lane;

	LIST_FOREACH(lane, &lanes, entry) {
		if (lane->reactor_id == link->reactor_id && lane->cq.domain == link->domain &&
		    kw_rdma_cq_reserve(&lane->cq, cq_entries(link)))
			break;
	}
	link->lane = lane ? lane : create_lane(link, err);
	if (!link->lane)
		return -1;
	link->lane->users++;
	return 0;
}

static void leave_lane(struct kw_host_link *link)
{
	struct kw_host_lane *lane = link->lane;

	kw_rdma_cq_unreserve(&lane->cq, cq_entries(link));
	if (--lane->users > 0)
		return;
	LIST_REMOVE(lane, entry);
	kw_rdma_cq_destroy(&lane->cq);
	free(lane);
}

static int allocate(struct kw_host_link *link, struct kw_error *err)
{
	size_t bounce_size = link->qid ? KW_MAX(link->session.max_transfer, IO_BOUNCE_MIN)
				       : KW_NVME_ADMIN_DATA_MAX;

	link->transfers = kw_lines_alloc(link->receive_count * sizeof(*link->transfers));
	link->receives = kw_lines_alloc(link->receive_count * sizeof(*link->receives));
	if (!link->transfers || !link->receives)
		return kw_fail(err, -ENOMEM, "no memory for %u commands", link->depth);
	link->memory_size = bounce_size + link->receive_count * (sizeof(struct kw_nvme_cmd) +
								 sizeof(struct kw_nvme_cpl));
	link->memory = kw_dma_alloc(link->memory_size, link->domain->node, err);
	if (!link->memory)
		return -1;
	const struct ibv_mr *region = kw_rdma_find_memory(link->domain, link->memory, 1);

	if (!region)
		return kw_fail(err, -ENODEV, "the RDMA device %s is gone", link->domain->name);
	link->local_key = region->lkey;
	link->remote_key = region->rkey;
	link->bounce.memory = link->memory;
	link->bounce.chunk_size = bounce_size / KW_BOUNCE_CHUNKS;
	link->capsules = (void *)(link->memory + bounce_size);
	return 0;
}

static int create_queue_pair(struct kw_host_link *link, struct kw_error *err)
{
	struct ibv_qp_cap capacity = {
		.max_send_wr = link->send_limit,
		.max_recv_wr = link->receive_count,
		.max_send_sge = link->capsule_data ? 2 : 1,
		.max_recv_sge = 1,
		.max_inline_data = sizeof(struct kw_nvme_cmd),
	};

	if (kw_rdma_create_qp(&link->endpoint, &link->lane->cq, NULL, &capacity, err) < 0)
		return -1;
	link->qp = link->endpoint.id->qp;
	link->sends_inline = capacity.max_inline_data >= sizeof(struct kw_nvme_cmd);
	return 0;
}

int kw_host_link_equip(struct kw_host_link *link, struct kw_error *err)
{
	link->domain = kw_rdma_domain_get(link->endpoint.id->verbs, KW_RDMA_HOST, err);
	if (!link->domain || choose_sizes(link, err) < 0 || enter_lane(link, err) < 0 ||
	    allocate(link, err) < 0)
		return -1;
	return create_queue_pair(link, err);
}

void kw_host_link_strip(struct kw_host_link *link)
{
	kw_dma_free(link->memory, link->memory_size);
	free(link->receives);
	free(link->transfers);
	if (link->lane)
		leave_lane(link);
	if (link->domain)
		kw_rdma_domain_put(link->domain);
	link->memory = NULL;
	link->receives = NULL;
	link->transfers = NULL;
	link->lane = NULL;
	link->domain = NULL;
	link->capsule_data = 0;
}

/* Receive queues, shared or not, and the buffers that commands arrive in. */
#include "nvmf/rdma/rdma.h"

#include <errno.h>
#include <stdlib.h>

/* A device may read a write's data straight from here, so it starts on a sector at least. */
#define DATA_ALIGNMENT 512

static void append(struct kw_receive *receive)
{
	struct kw_receive_ring *ring = receive->ring;

	receive->request.next = NULL;
	*ring->returned_end = &receive->request;
	ring->returned_end = &receive->request.next;
}

void kw_ring_return(struct kw_receive *receive)
{
	struct kw_receive_ring *ring = receive->ring;

	if (kw_unlikely(ring->owner && kw_rdma_is_closed(ring->owner)))
		return;
	append(receive);
	kw_defer(&ring->post, KW_STAGE_SEND);
}

static int post_chain(const struct kw_receive_ring *ring, struct ibv_recv_wr *first)
{
	struct ibv_recv_wr *refused;

	ring->lane->stats.recv_doorbell_updates++;
	for (const struct ibv_recv_wr *request = first; request; request = request->next)
		ring->lane->stats.total_recv_wrs++;
	return ring->shared ? ibv_post_srq_recv(ring->shared, first, &refused)
			    : ibv_post_recv(ring->owner->qp, first, &refused);
}

void kw_ring_post(struct kw_receive_ring *ring)
{
	struct ibv_recv_wr *next = ring->returned;
	int result = 0;

	ring->returned = NULL;
	ring->returned_end = &ring->returned;
	while (next && result == 0) {
		struct ibv_recv_wr *first = next;

		next = ring->lane->chains_requests ? NULL : first->next;
		if (next)
			first->next = NULL;
		result = post_chain(ring, first);
	}
	if (kw_likely(result == 0))
		return;
	if (ring->owner)
		kw_nvmf_queue_fail(&ring->owner->queue, "cannot post a receive: %s",
				   kw_strerror(result));
	else if (!kw_rdma_domain_is_gone(ring->lane->cq.domain))
		kw_log(KW_LOG_ERROR, "%s cannot post to a shared receive queue: %s",
		       ring->lane->cq.domain->name, kw_strerror(result));
}

static void post_deferred(struct kw_task *task)
{
	kw_ring_post(KW_CONTAINER_OF(task, struct kw_receive_ring, post));
}

/* The memory holds every receive's data, and then every command. */
static void lay_out(struct kw_receive_ring *ring, uint32_t data_size, size_t stride)
{
	uintptr_t data = (uintptr_t)ring->memory;
	uintptr_t commands = data + ring->size * stride;
	uint32_t key = kw_rdma_find_memory(ring->lane->cq.domain, ring->memory, 1)->lkey;

	for (uint32_t i = 0; i < ring->size; i++) {
		struct kw_receive *receive = &ring->receives[i];

		*receive = (struct kw_receive){
			.work.done = kw_rdma_on_receive,
			.ring = ring,
			.request.wr_id = (uintptr_t)&receive->work,
			.request.sg_list = receive->parts,
			.request.num_sge = data_size > 0 ? 2 : 1,
			.parts[0] = {commands + i * sizeof(struct kw_nvme_cmd),
				     sizeof(struct kw_nvme_cmd), key},
			.parts[1] = {data + i * stride, data_size, key},
		};
		append(receive);
	}
}

static int create_shared_queue(struct kw_receive_ring *ring, struct kw_error *err)
{
	const struct kw_rdma_domain *domain = ring->lane->cq.domain;
	struct ibv_srq_init_attr wanted = {
		.attr = {.max_wr = ring->size, .max_sge = KW_COUNT_OF(ring->receives->parts)},
	};

	ring->shared = ibv_create_srq(domain->pd, &wanted);
	return ring->shared
		       ? 0
		       : kw_rdma_fail(err, errno, domain->name, "create a shared receive queue");
}

int kw_ring_create(struct kw_receive_ring *ring, struct kw_lane *lane, uint32_t size,
		   struct kw_rdma_connection *owner, struct kw_error *err)
{
	uint32_t data_size = lane->station->transport->core.options.in_capsule_size;
	size_t stride = kw_round_up(data_size, DATA_ALIGNMENT);
	int cpu = kw_reactor_describe(kw_reactor_at(lane->reactor_index)).cpu;

	*ring = (struct kw_receive_ring){
		.lane = lane,
		.owner = owner,
		.size = size,
		.returned_end = &ring->returned,
		.post.run = post_deferred,
		.receives = kw_lines_alloc(size * sizeof(*ring->receives)),
		.memory_size = size * (stride + sizeof(struct kw_nvme_cmd)),
	};
	kw_error_set(err, -ENOMEM, "no memory for %u receives", size);
	if (ring->receives)
		ring->memory = kw_dma_alloc(ring->memory_size, kw_cpu_node(cpu), err);
	if (!ring->memory || (!owner && create_shared_queue(ring, err) < 0)) {
		kw_ring_destroy(ring);
		return -1;
	}
	lay_out(ring, data_size, stride);
	return 0;
}

void kw_ring_destroy(struct kw_receive_ring *ring)
{
	if (ring->shared)
		ibv_destroy_srq(ring->shared);
	kw_dma_free(ring->memory, ring->memory_size);
	free(ring->receives);
	*ring = (struct kw_receive_ring){0};
}

/* The transport as the core sees it. */
#include "nvmf/rdma/rdma.h"

#include <errno.h>
#include <stdlib.h>

static void tend(struct kw_rdma_user *user)
{
	struct kw_rdma_transport *transport = KW_CONTAINER_OF(user, struct kw_rdma_transport, user);
	struct kw_station *station;
	struct kw_station *next;

	kw_rdma_tend_listeners(transport);
	kw_rdma_tend_connections(transport);
	TAILQ_FOREACH_SAFE(station, &transport->stations, link, next) {
		if (kw_rdma_domain_is_gone(station->domain) && TAILQ_EMPTY(&station->lanes))
			kw_station_destroy(station);
	}
}

static struct kw_nvmf_transport *create(const struct kw_nvmf_options *options,
					const struct kw_args *args, struct kw_error *err)
{
	struct kw_rdma_transport *transport = malloc(sizeof(*transport));

	if (!transport) {
		kw_error_set(err, -ENOMEM, "no memory for a transport");
		return NULL;
	}
	*transport = (struct kw_rdma_transport){
		.core = {.ops = &kw_nvmf_rdma, .options = *options},
		.shared_ring_size =
			kw_arg_bool(args, "no_srq") ? 0 : kw_arg_uint(args, "max_srq_depth"),
		.first_cq_size = kw_arg_uint(args, "num_cqe"),
		.ack_timeout_ms = kw_arg_uint(args, "ack_timeout"),
		.backlog = (int)kw_arg_uint(args, "acceptor_backlog"),
		.chains_requests = !kw_arg_bool(args, "no_wr_batching"),
		.user.tend = tend,
	};
	TAILQ_INIT(&transport->stations);
	TAILQ_INIT(&transport->listeners);
	TAILQ_INIT(&transport->connections);
	if (kw_rdma_join(&transport->user, err) == 0)
		return &transport->core;
	free(transport);
	return NULL;
}

static void destroy(struct kw_nvmf_transport *core)
{
	struct kw_rdma_transport *transport = kw_rdma_transport_of(core);

	while (!TAILQ_EMPTY(&transport->stations))
		kw_station_destroy(TAILQ_FIRST(&transport->stations));
	kw_rdma_leave(&transport->user);
	free(transport);
}

static void visit_executing(struct kw_nvmf_queue *queue,
			    void (*visit)(struct kw_req *req, void *arg), void *arg)
{
	struct kw_rdma_connection *connection = kw_rdma_connection_of(queue);

	for (uint32_t i = 0; i < connection->slots_touched; i++) {
		if (connection->slots[i].state == KW_RDMA_SLOT_EXECUTING)
			visit(&connection->slots[i].req, arg);
	}
}

const struct kw_nvmf_transport_ops kw_nvmf_rdma = {
	.name = "RDMA",
	.type = NVMF_TRTYPE_RDMA,
	.address_subtype.rdma = {.qptype = NVMF_RDMA_QPTYPE_CONNECTED,
				 .prtype = NVMF_RDMA_PRTYPE_NOT_SPECIFIED,
				 .cms = NVMF_RDMA_CMS_RDMA_CM},
	.default_in_capsule_size = 4 * KW_KIB,
	.sgl_support = 1 | NVME_CTRL_SGLS_KEYED | NVME_CTRL_SGLS_OFFSET,
	.settings = (const char *const[]){"max_srq_depth", "no_srq", "num_cqe", "acceptor_backlog",
					  "no_wr_batching", NULL},
	.create = create,
	.destroy = destroy,
	.listen = kw_rdma_listen,
	.unlisten = kw_rdma_unlisten,
	.free_queue = kw_rdma_free_queue,
	.add_stats = kw_rdma_add_stats,
	.complete = kw_rdma_complete,
	.transfer = kw_rdma_transfer,
	.visit_executing = visit_executing,
	.drop_data = kw_rdma_drop_data,
	.close = kw_rdma_close_queue,
};

/* What nvmf_get_stats reports of each reactor and device. */
#include "nvmf/rdma/rdma.h"

struct sum {
	const struct kw_lane *lane;
	struct kw_lane_stats *total;
};

static void add_on_reactor(void *arg)
{
	const struct sum *sum = arg;
	const struct kw_rdma_cq_stats *cq = &sum->lane->cq.stats;
	const struct kw_lane_stats *part = &sum->lane->stats;
	struct kw_lane_stats *total = sum->total;

	total->polls += cq->polls;
	total->idle_polls += cq->idle_polls;
	total->completions += cq->completions;
	total->requests += part->requests;
	total->request_latency += part->request_latency;
	total->pending_rdma_read += part->pending_rdma_read;
	total->pending_rdma_write += part->pending_rdma_write;
	total->pending_rdma_send += part->pending_rdma_send;
	total->total_send_wrs += part->total_send_wrs;
	total->send_doorbell_updates += part->send_doorbell_updates;
	total->total_recv_wrs += part->total_recv_wrs;
	total->recv_doorbell_updates += part->recv_doorbell_updates;
}

void kw_lane_add_stats(struct kw_lane_stats *total, const struct kw_lane *lane)
{
	struct sum sum = {.lane = lane, .total = total};

	kw_reactor_call(kw_reactor_at(lane->reactor_index), add_on_reactor, &sum);
}

static struct kw_lane_stats station_stats(const struct kw_station *station,
					  unsigned int reactor_index)
{
	struct kw_lane_stats total = station->past_stats[reactor_index];
	const struct kw_lane *lane;

	TAILQ_FOREACH(lane, &station->lanes, link) {
		if (lane->reactor_index == reactor_index)
			kw_lane_add_stats(&total, lane);
	}
	return total;
}

static json_t *describe_station(const struct kw_station *station, unsigned int reactor_index)
{
	const struct kw_lane_stats stats = station_stats(station, reactor_index);
	const struct {
		const char *name;
		uint64_t value;
	} fields[] = {
		{"polls", stats.polls},
		{"idle_polls", stats.idle_polls},
		{"completions", stats.completions},
		{"requests", stats.requests},
		{"request_latency", stats.request_latency},
		/* A host with no free slot has broken the protocol, so none waits for one. */
		{"pending_free_request", 0},
		{"pending_rdma_read", stats.pending_rdma_read},
		{"pending_rdma_write", stats.pending_rdma_write},
		{"pending_rdma_send", stats.pending_rdma_send},
		{"total_send_wrs", stats.total_send_wrs},
		{"send_doorbell_updates", stats.send_doorbell_updates},
		{"total_recv_wrs", stats.total_recv_wrs},
		{"recv_doorbell_updates", stats.recv_doorbell_updates},
	};
	json_t *entry = json_pack("{ss}", "name", station->domain->name);

	for (size_t i = 0; i < KW_COUNT_OF(fields); i++)
		json_object_set_new(entry, fields[i].name, kw_json_uint(fields[i].value));
	return entry;
}

void kw_rdma_add_stats(struct kw_nvmf_transport *core, unsigned int reactor_index, json_t *entry)
{
	json_t *devices = json_array();
	const struct kw_station *station;

	TAILQ_FOREACH(station, &kw_rdma_transport_of(core)->stations, link)
		json_array_append_new(devices, describe_station(station, reactor_index));
	json_object_set_new(entry, "pending_data_buffer",
			    kw_json_uint(kw_buffer_pool_waits(core->pools[reactor_index])));
	json_object_set_new(entry, "devices", devices);
}

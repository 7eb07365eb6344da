/* Stations, which last as long as their device, and lanes, which last as long as they are used. */
#include "nvmf/rdma/rdma.h"

#include <errno.h>
#include <stdlib.h>

struct kw_station *kw_station_for(struct kw_rdma_transport *transport, struct ibv_context *verbs,
				  struct kw_error *err)
{
	struct kw_station *station;

	TAILQ_FOREACH(station, &transport->stations, link) {
		if (station->domain->verbs == verbs && !kw_rdma_domain_is_gone(station->domain))
			return station;
	}
	station = calloc(1, sizeof(*station) + kw_reactor_count() * sizeof(station->past_stats[0]));
	if (!station) {
		kw_error_set(err, -ENOMEM, "no memory for an RDMA device");
		return NULL;
	}
	station->domain = kw_rdma_domain_get(verbs, KW_RDMA_TARGET, err);
	if (!station->domain) {
		free(station);
		return NULL;
	}
	station->transport = transport;
	TAILQ_INIT(&station->lanes);
	TAILQ_INSERT_TAIL(&transport->stations, station, link);
	return station;
}

void kw_station_destroy(struct kw_station *station)
{
	TAILQ_REMOVE(&station->transport->stations, station, link);
	kw_rdma_domain_put(station->domain);
	free(station);
}

/* Lanes */

static void start_on_reactor(void *arg)
{
	struct kw_lane *lane = arg;

	lane->start_result = kw_rdma_cq_start(&lane->cq);
}

static void stop_on_reactor(void *arg)
{
	struct kw_lane *lane = arg;

	kw_rdma_cq_stop(&lane->cq);
	kw_defer_cancel(&lane->ring.post);
}

static int start_lane(struct kw_lane *lane, uint32_t cq_entries, struct kw_error *err)
{
	struct kw_station *station = lane->station;
	uint32_t size = KW_MAX(cq_entries, station->transport->first_cq_size);

	if (kw_rdma_cq_create(&lane->cq, station->domain, size, err) < 0)
		return -1;
	lane->start_result = -ENOSPC;
	if (kw_rdma_cq_reserve(&lane->cq, cq_entries))
		kw_reactor_call(kw_reactor_at(lane->reactor_index), start_on_reactor, lane);
	if (lane->start_result == 0)
		return 0;
	kw_rdma_cq_destroy(&lane->cq);
	return kw_fail(err, lane->start_result, "cannot poll %u completions of %s: %s", cq_entries,
		       station->domain->name, kw_strerror(lane->start_result));
}

static struct kw_lane *create_lane(struct kw_station *station, unsigned int reactor_index,
				   uint32_t cq_entries, struct kw_error *err)
{
	struct kw_lane *lane = kw_lines_alloc(sizeof(*lane));

	if (!lane) {
		kw_error_set(err, -ENOMEM, "no memory for a completion queue");
		return NULL;
	}
	lane->station = station;
	lane->reactor_index = reactor_index;
	lane->chains_requests = station->transport->chains_requests;
	lane->can_invalidate = station->domain->can_invalidate;
	lane->users = 1;
	if (start_lane(lane, cq_entries, err) < 0) {
		free(lane);
		return NULL;
	}
	TAILQ_INSERT_TAIL(&station->lanes, lane, link);
	return lane;
}

/* A reactor gets a second lane only on a device whose completion queues cannot grow enough. */
struct kw_lane *kw_lane_enter(struct kw_station *station, unsigned int reactor_index,
			      uint32_t cq_entries, struct kw_error *err)
{
	struct kw_lane *lane;

	TAILQ_FOREACH(lane, &station->lanes, link) {
		if (lane->reactor_index == reactor_index &&
		    kw_rdma_cq_reserve(&lane->cq, cq_entries)) {
			lane->users++;
			return lane;
		}
	}
	return create_lane(station, reactor_index, cq_entries, err);
}

void kw_lane_leave(struct kw_lane *lane, uint32_t cq_entries)
{
	struct kw_station *station = lane->station;

	kw_rdma_cq_unreserve(&lane->cq, cq_entries);
	if (--lane->users > 0)
		return;
	kw_reactor_call(kw_reactor_at(lane->reactor_index), stop_on_reactor, lane);
	kw_lane_add_stats(&station->past_stats[lane->reactor_index], lane);
	TAILQ_REMOVE(&station->lanes, lane, link);
	kw_ring_destroy(&lane->ring);
	kw_rdma_cq_destroy(&lane->cq);
	free(lane);
}

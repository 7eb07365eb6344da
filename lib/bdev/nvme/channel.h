/* What a reactor keeps for an nvme bdev. */
#pragma once

#include "bdev/nvme/module.h"

/* One channel's use of one path. */
struct kw_route {
	struct kw_nvme_queue *queue;
	struct kw_nvme_ns ns; /* Its own copy, which cancelling makes void. */
	struct kw_path_limits limits;
	uint32_t bit; /* Its own among the channel's routes; 0 once it is retired. */
	struct kw_nvme_channel *channel;
	struct kw_path *path;
	struct kw_lane *lane;
	struct kw_task closed;
	TAILQ_ENTRY(kw_route) link;
};

TAILQ_HEAD(kw_routes, kw_route);

/* Its reactor changes `routes` and `policy` with the controller's lock, and reads them without. */
struct kw_nvme_channel {
	struct kw_route *only; /* NULL unless there is exactly one. */
	struct kw_routes routes;
	struct kw_route *_Atomic current; /* The last one chosen. NULL if there is none. */
	uint32_t turn_count;		  /* I/Os that round robin has given it. */
	struct kw_path_policy policy;
	uint32_t preferences;

	struct kw_routes retired; /* They get no more I/O, and close once they have none. */
	struct kw_timer retire_timer;
	struct kw_nvme_disk *disk;
	struct kw_reactor *reactor;
	unsigned int reactor_id;
	bool closing;
	struct kw_gate gate; /* Counts the routes that have yet to close. */
	struct kw_task *closed;

	/* Need the controller's lock. */
	bool notice_posted;
	struct kw_task notice;
	LIST_ENTRY(kw_nvme_channel) link;
};

/* io.c */

kw_nvme_detour kw_route_detour;
/* Any thread, with the controller's lock: whether the policy would send I/O this way now. */
bool kw_route_is_current(const struct kw_route *route);

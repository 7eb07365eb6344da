/* A running split ring. It belongs to its session's reactor. */
#pragma once

#include "vhost/core.h"
#include "vhost/inflight.h"

/* Answers are shown to the guest so many at a time, so that it refills while we work. */
#define KW_VHOST_ANSWER_BATCH 8

struct kw_vhost_queue {
	struct kw_vhost_connection *connection;
	const struct kw_vhost_device_ops *ops;
	const struct vring_desc *descriptors;
	volatile struct vring_avail *available;
	volatile struct vring_used *used;
	uint16_t size;
	uint16_t next_available;
	uint16_t next_used;
	uint16_t used_at_last_look; /* When we last asked whether the guest wants an interrupt. */
	bool has_event_index;
	bool is_halted;	   /* It takes no more requests. */
	bool is_abandoned; /* Nor does it touch its rings. */
	uint16_t index;
	uint16_t replay_count;
	uint32_t answer_count;
	uint16_t answers[KW_VHOST_ANSWER_BATCH];
	uint32_t answer_lengths[KW_VHOST_ANSWER_BATCH];
	struct kw_inflight inflight;
	unsigned int faults_seen;
	uint64_t last_work_ticks;
	uint64_t linger_ticks;
	struct kw_gate gate;

	/* One for each entry of the ring. Those never used cost no memory. */
	struct kw_vhost_request *free_requests;
	char *requests;
	uint32_t request_stride;
	uint32_t requests_ever;

	struct kw_poller poller;
	struct kw_watch kick;
	struct kw_task flush;
	int call_fd;
	int error_fd;

	/* Interrupt coalescing */
	struct kw_timer interrupt_timer;
	uint64_t window_start_ticks;
	uint32_t window_answers;
	uint64_t interrupt_gap_ticks;
	uint64_t last_interrupt_ticks;

	struct kw_vhost_ring_addresses addresses;
	struct kw_vhost_mapping *inflight_mapping;
	struct kw_task drained;
	uint16_t replay[]; /* Left unanswered by an earlier process, newest first. */
};

/* Begins to serve the ring, whose place has been set. `kick_fd` may be -1. Returns 0 or -errno. */
int kw_vhost_queue_run(struct kw_vhost_queue *queue, int kick_fd);
/* `reason`, if given, is the guest's mistake. */
void kw_vhost_queue_halt(struct kw_vhost_queue *queue, const char *reason);
/* Shows the last answers, and leaves the ring as whoever serves it next expects it. */
void kw_vhost_queue_finish(struct kw_vhost_queue *queue);
void kw_vhost_queue_interrupt(struct kw_vhost_queue *queue);
void kw_vhost_memory_leave(struct kw_vhost_connection *connection, struct kw_vhost_memory *memory);

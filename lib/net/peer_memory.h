/*
 * What a target's connection has to itself, beside its share of a buffer pool, so that no peer can
 * stop another. It is address space, which costs memory only once it is touched.
 */
#pragma once

#include "reactor/reactor.h"

/* A peer that leaves a pool's buffer waiting for this many whole periods is cut off. */
#define KW_PEER_STALL_PERIODS 2
#define KW_PEER_PERIOD_MS 15000

enum kw_buffer_source {
	KW_BUFFER_NONE,
	KW_BUFFER_POOL,
	KW_BUFFER_SPILL,
	KW_BUFFER_RESERVE,
	KW_BUFFER_INHERITED, /* From a predecessor, in a live upgrade. */
};

struct kw_peer_layout {
	size_t slot_count;
	size_t slot_size;
	size_t unsent_size;
	size_t reserve_size;
	size_t spill_size;
};

struct kw_peer_memory {
	void *start;
	size_t size;
	uint8_t *unsent;  /* For bytes that the socket did not take, and that cannot stay. */
	uint8_t *reserve; /* One whole buffer, for when others have emptied the pool. */
	uint8_t *spill;	  /* For each slot, room for data that cannot wait for a buffer. */
	size_t spill_size;
	bool reserve_taken;

	/* It runs while the connection is in use. Its owner counts the rounds. */
	uint8_t round;
	struct kw_timer watchdog;
};

/* Returns the slots, which are zeros; or NULL if there is no address space. */
void *kw_peer_memory_create(struct kw_peer_memory *memory, const struct kw_peer_layout *layout,
			    void (*on_watchdog)(struct kw_timer *timer));
/* For an idle connection. The slots are zeros again. */
void kw_peer_memory_discard(struct kw_peer_memory *memory);
/* Closing on unread input resets a connection, which would drop our last PDU. No slot is in use. */
void kw_peer_memory_drop_input(struct kw_peer_memory *memory, int fd);
/* Takes one that was never created, too. */
void kw_peer_memory_free(struct kw_peer_memory *memory);

static inline void *kw_peer_spill(const struct kw_peer_memory *memory, size_t slot_index)
{
	return memory->spill + slot_index * memory->spill_size;
}

/*
 * Gives the reserve to the share's oldest waiter, and returns that, out of the pool's line. NULL if
 * the reserve is taken, or if a buffer that the share holds will come back for that waiter.
 */
static inline struct kw_buffer_waiter *kw_peer_offer_reserve(struct kw_peer_memory *memory,
							     struct kw_buffer_share *share)
{
	struct kw_buffer_waiter *oldest = TAILQ_FIRST(&share->waiters);

	if (kw_likely(!oldest) || memory->reserve_taken ||
	    kw_buffer_share_holds(share, oldest->size))
		return NULL;
	memory->reserve_taken = true;
	kw_buffer_cancel(share, oldest);
	return oldest;
}

/* Gives a buffer back to where it came from. Offer the reserve afterwards. */
static inline void kw_peer_put_buffer(struct kw_peer_memory *memory, struct kw_buffer_share *share,
				      enum kw_buffer_source source, void *buffer, uint32_t size)
{
	if (source == KW_BUFFER_POOL)
		kw_buffer_put(share, buffer, size);
	else if (source == KW_BUFFER_RESERVE)
		memory->reserve_taken = false;
}

void kw_peer_start_watchdog(struct kw_peer_memory *memory);

/* For a buffer that has waited for the peer since that round. */
static inline bool kw_peer_is_stalling(const struct kw_peer_memory *memory,
				       enum kw_buffer_source source, uint8_t since)
{
	return source == KW_BUFFER_POOL && (uint8_t)(memory->round - since) > KW_PEER_STALL_PERIODS;
}

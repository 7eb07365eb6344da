#include "net/peer_memory.h"

#include <sys/socket.h>

void *kw_peer_memory_create(struct kw_peer_memory *memory, const struct kw_peer_layout *layout,
			    void (*on_watchdog)(struct kw_timer *timer))
{
	size_t unsent_at = kw_round_up(layout->slot_count * layout->slot_size, KW_PAGE_SIZE);
	size_t reserve_at = unsent_at + kw_round_up(layout->unsent_size, KW_PAGE_SIZE);
	size_t spill_at = reserve_at + kw_round_up(layout->reserve_size, KW_PAGE_SIZE);
	size_t spill_size = kw_round_up(layout->spill_size, KW_PAGE_SIZE);
	size_t size = spill_at + layout->slot_count * spill_size;
	uint8_t *start = kw_sparse_alloc(size);

	if (!start)
		return NULL;
	*memory = (struct kw_peer_memory){
		.start = start,
		.size = size,
		.unsent = start + unsent_at,
		.reserve = start + reserve_at,
		.spill = start + spill_at,
		.spill_size = spill_size,
		.watchdog.expired = on_watchdog,
	};
	return start;
}

void kw_peer_memory_discard(struct kw_peer_memory *memory)
{
	kw_sparse_discard(memory->start, memory->size);
}

void kw_peer_memory_drop_input(struct kw_peer_memory *memory, int fd)
{
	recv(fd, memory->start, memory->size, MSG_TRUNC);
}

void kw_peer_memory_free(struct kw_peer_memory *memory)
{
	kw_sparse_free(memory->start, memory->size);
}

void kw_peer_start_watchdog(struct kw_peer_memory *memory)
{
	kw_timer_start(&memory->watchdog, kw_ticks_from_ms(KW_PEER_PERIOD_MS));
}

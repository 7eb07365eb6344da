/*
 * The PCIe transport. A link is one queue pair in memory, which its reactor fills and polls.
 * Whatever waits for the drive (enabling, creating and deleting queues, aborting, stopping) is done
 * by the drive's keeper, a thread that otherwise sleeps and never waits for a reactor to poll.
 */
#pragma once

#include "nvme/bounce.h"
#include "nvme/host.h"
#include "pci/pci.h"

#define KW_PCIE_DOORBELLS 0x1000
/* What every register of a drive that is no longer there reads as. */
#define KW_PCIE_ABSENT UINT32_MAX
#define KW_PCIE_ABSENT_REASON "its registers read as all ones, so it has been removed or has died"

/* DMA memory under both of its names. */
struct kw_pcie_area {
	void *memory;
	uint64_t bus_address;
};

struct kw_pcie_doorbell {
	volatile uint32_t *bell;
	uint32_t *shadow; /* NULL without shadow doorbells. */
	const uint32_t *event_index;
	uint16_t rung;
};

/* What the transport keeps beside a slot. */
struct kw_pcie_transfer {
	uint64_t chunks; /* Of the bounce buffer. */
	bool at_drive;
	STAILQ_ENTRY(kw_pcie_transfer) entry;
};

struct kw_pcie_link {
	/* Fixed once the keeper has answered */
	struct kw_nvme_queue *queue;
	struct kw_pcie_drive *drive;
	const struct kw_pci_device *device; /* Only between kw_pcie_enter() and kw_pcie_leave(). */
	struct kw_reactor *reactor;
	struct kw_nvme_session session;
	uint16_t qid;
	uint16_t entries; /* In each ring: one more than the commands, so that neither fills. */
	uint32_t page_size;
	uint32_t list_size; /* For each slot; a power of two, so that no list crosses a page. */
	struct kw_pcie_area submissions;
	struct kw_pcie_area completions;
	struct kw_pcie_area lists;
	struct kw_pcie_area bounce_area;
	struct kw_pcie_area shadows; /* The admin link has these two for all. */
	struct kw_pcie_area event_indexes;
	void *memory;
	size_t memory_size;

	/* The reactor's */
	struct kw_pcie_doorbell tail_bell;
	struct kw_pcie_doorbell head_bell;
	uint16_t tail;
	uint16_t head;
	uint16_t phase;
	uint16_t at_drive;
	bool is_open;
	struct kw_bounce bounce;
	STAILQ_HEAD(, kw_pcie_transfer) line; /* Submitted, and not yet in the ring. */
	struct kw_task flush;
	struct kw_poller poller;
	struct kw_timer admin_timer;
	uint32_t admin_pause_us;

	atomic_bool in_use;
	atomic_bool revoked;

	/* Needs the drive's mutex */
	enum {
		KW_LINK_WANTED,
		KW_LINK_GIVEN,	 /* The drive may reach its memory and its commands' buffers. */
		KW_LINK_STUCK,	 /* Likewise, until the controller is stopped. */
		KW_LINK_RELEASED /* The drive and the keeper have done with it. */
	} state;
	bool is_retired; /* Its reactor has done with it, and waits for `dead`. */
	/* Set before retiring. A drive that is about to be reset may hang in deleting the queue. */
	bool awaits_reset;
	uint16_t *aborts;
	uint16_t abort_count;
	TAILQ_ENTRY(kw_pcie_link) entry;

	/* The keeper's, until it answers */
	bool has_cq;
	bool has_sq;
	bool drive_is_lost;
	struct kw_error failure; /* Its code is 0 for success. */

	struct kw_task answered;
	struct kw_task dead;
	struct kw_task free;
	struct kw_pcie_transfer transfers[];
};

struct kw_pcie_drive {
	/* Fixed */
	struct kw_nvme_ctrlr *ctrlr;
	struct kw_pci_device *device; /* Until the keeper closes it. */
	char address[KW_PCI_ADDRESS_SIZE];
	uint32_t page_size;
	uint32_t stride;
	pthread_t keeper;

	/* Needs `mutex`, which the I/O path never takes and nobody holds for long */
	pthread_mutex_t mutex;
	pthread_cond_t work;
	TAILQ_HEAD(, kw_pcie_link) links; /* All but the released ones. */

	atomic_bool is_closing;
	atomic_bool is_closed;
	LIST_ENTRY(kw_pcie_drive) closing_entry;
	struct kw_watch recall; /* The service reactor's. */

	/* The keeper's */
	struct kw_pcie_link *admin;
	bool needs_function_reset;
	enum {
		KW_SHADOWS_UNTRIED,
		KW_SHADOWS_ON,
		KW_SHADOWS_OFF
	} shadows;
};

/*
 * Barriers against a device, which is outside the domain that C11's cover on arm64. x86-64 keeps
 * every order but that of a store and a later load.
 */
#if defined(__aarch64__)
#define kw_pcie_order_loads() __asm__ volatile("dmb oshld" ::: "memory")
#define kw_pcie_order_before_store() __asm__ volatile("dmb osh" ::: "memory")
#define kw_pcie_order_store_and_load() __asm__ volatile("dmb osh" ::: "memory")
#else
#define kw_pcie_order_loads() __asm__ volatile("" ::: "memory")
#define kw_pcie_order_before_store() __asm__ volatile("" ::: "memory")
#define kw_pcie_order_store_and_load() __asm__ volatile("mfence" ::: "memory")
#endif

static inline volatile uint32_t *kw_pcie_register(const struct kw_pci_device *device, size_t offset)
{
	return (volatile uint32_t *)((volatile char *)device->registers + offset);
}

static inline uint32_t kw_pcie_read(const struct kw_pci_device *device, size_t offset)
{
	return __atomic_load_n(kw_pcie_register(device, offset), __ATOMIC_ACQUIRE);
}

/* The drive sees it after everything that we did to memory before. */
/* NOLINTNEXTLINE(readability-non-const-parameter): the check misses atomic stores. */
static inline void kw_pcie_store(volatile uint32_t *word, uint32_t value)
{
	kw_pcie_order_before_store();
	__atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static inline void kw_pcie_leave(struct kw_pcie_link *link)
{
	atomic_store_explicit(&link->in_use, false, memory_order_release);
}

/*
 * A reactor touches the device only after this, and calls nobody back until it leaves. So the
 * keeper can take the device away from one that is not being polled. False if it has.
 */
static inline bool kw_pcie_enter(struct kw_pcie_link *link)
{
	/* Pairs with revoke_device(): either we see its mark, or it sees ours. */
	atomic_store(&link->in_use, true);
	if (kw_likely(!atomic_load(&link->revoked)))
		return true;
	kw_pcie_leave(link);
	return false;
}

/* controller.c: the registers. These block, and but for the first are the keeper's. */

/* Learns what the registers say, and fails if we cannot drive such a controller. */
int kw_pcie_examine(struct kw_pcie_drive *drive, struct kw_error *err);
/* From any state, with this admin link. Leaves the outcome in the link. */
void kw_pcie_enable(struct kw_pcie_drive *drive, struct kw_pcie_link *admin);
/* After either of these the drive reaches no memory, whether or not it obeyed. */
void kw_pcie_disable(struct kw_pcie_drive *drive);
void kw_pcie_shut_down(struct kw_pcie_drive *drive);

/* queues.c: queue pairs at the drive. The keeper's. */

/* Gives the link its memory and its doorbells. False, with the link's `failure`, if it cannot. */
bool kw_pcie_equip(struct kw_pcie_link *link);
/* Leaves the outcome in the link, which must be deleted either way. */
void kw_pcie_create_queues(struct kw_pcie_link *link);
/* False if the drive may still have them. The controller is then about to be stopped. */
bool kw_pcie_delete_queues(struct kw_pcie_link *link);
void kw_pcie_send_abort(struct kw_pcie_link *link, uint16_t cid);

/* keeper.c: any thread */

/* Blocks. */
int kw_pcie_drive_open(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err);
/* Once it is closed. */
void kw_pcie_drive_free(struct kw_pcie_drive *drive);
/* May be repeated. */
void kw_pcie_drive_close(struct kw_pcie_drive *drive);
/* Leads to `answered`, unless the link is retired first. */
void kw_pcie_want(struct kw_pcie_link *link);
/* Leads to `dead`. */
void kw_pcie_retire(struct kw_pcie_link *link);
void kw_pcie_want_abort(struct kw_pcie_link *link, uint16_t cid);

/* data.c: between kw_pcie_enter() and kw_pcie_leave() */

/* Fills in the data pointer. False if the command must wait for the bounce buffer. */
bool kw_pcie_place_data(struct kw_pcie_link *link, uint16_t index, struct kw_nvme_slot *slot);

/* io.c: the link's reactor */

void kw_pcie_link_open(struct kw_pcie_link *link);
void kw_pcie_link_close(struct kw_pcie_link *link);
void kw_pcie_link_submit(struct kw_pcie_link *link, struct kw_nvme_slot *slot);

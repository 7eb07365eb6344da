/* What a channel counts for --metrics. No RPC resets it or reshapes it. */
#pragma once

#include "bdev/bdev.h"
#include "handover/handover.h"
#include "metrics/metrics.h"

#define KW_METERED_TYPES (KW_IO_COPY + 1)

struct kw_meter {
	struct kw_type_meter {
		kw_counter ended; /* Lets a reader skip a type that is not used. */
		kw_counter errors;
		kw_counter blocks;
		kw_counter ticks;
		kw_counter buckets[KW_LATENCY_BUCKETS];
	} types[KW_METERED_TYPES];
};

static inline void kw_meter_count(struct kw_meter *meter, enum kw_io_type type,
				  uint64_t block_count, kw_status status, uint64_t ticks)
{
	struct kw_type_meter *counts = &meter->types[type];

	kw_counter_add(&counts->ended, 1);
	if (kw_unlikely(status != NVME_SC_SUCCESS)) {
		kw_counter_add(&counts->errors, 1);
		return;
	}
	kw_counter_add(&counts->blocks, block_count);
	kw_counter_add(&counts->ticks, ticks);
	kw_counter_add(&counts->buckets[kw_latency_bucket(ticks)], 1);
}

/* With `channels_lock`: the bdev keeps the meter of a closing channel, or what that counted. */
void kw_meter_keep(struct kw_meter **kept, struct kw_meter **closing);
/* For a live upgrade. `null` if nothing has been counted. */
json_t *kw_meter_pack(const struct kw_bdev *bdev, struct kw_parcel *parcel);
int kw_meter_unpack(const struct kw_bdev *bdev, json_t *packed, const struct kw_parcel *parcel);

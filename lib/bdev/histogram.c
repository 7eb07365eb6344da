/*
 * Each channel counts for itself, and notices by itself that the histogram has been restarted. So
 * control code only ever reads, and never waits for a reactor.
 */
#include "bdev/layer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Room for any shape. Only the pages that are used cost memory. */
#define TALLY_SIZE \
	(sizeof(struct kw_tally) + (64 * sizeof(kw_counter) << KW_HISTOGRAM_GRANULARITY_MAX))

static bool is_current(const struct kw_tally *tally, struct kw_histogram_shape shape)
{
	return tally && tally->serial == shape.serial;
}

/* For the tally's one writer. NULL if there is no address space for it. */
static struct kw_tally *prepare(struct kw_tally *_Atomic *place, struct kw_histogram_shape shape)
{
	struct kw_tally *tally = *place;

	if (kw_likely(is_current(tally, shape)))
		return tally;
	if (!tally) {
		tally = kw_sparse_alloc(TALLY_SIZE);
		if (!tally)
			return NULL;
		*place = tally;
	} else {
		for (size_t i = 0; i < kw_histogram_size(shape); i++)
			kw_counter_set(&tally->buckets[i], 0);
	}
	tally->serial = shape.serial;
	return tally;
}

void kw_histogram_add(struct kw_channel *channel, enum kw_io_type type, uint64_t ticks)
{
	struct kw_histogram_shape shape = channel->public.bdev->state->histogram_shape;
	struct kw_tally *tally =
		shape.io_types >> type & 1 ? prepare(&channel->tally, shape) : NULL;

	if (tally)
		kw_counter_add(&tally->buckets[kw_histogram_bucket(shape, ticks)], 1);
}

void kw_histogram_keep(struct kw_channel *channel)
{
	struct kw_bdev_state *state = channel->public.bdev->state;
	struct kw_histogram_shape shape = state->histogram_shape;
	struct kw_tally *tally = channel->tally;
	struct kw_tally *kept = state->closed_tally;

	if (is_current(tally, shape) && is_current(kept, shape)) {
		for (size_t i = 0; i < kw_histogram_size(shape); i++)
			kw_counter_add(&kept->buckets[i], kw_counter_get(&tally->buckets[i]));
	} else if (is_current(tally, shape)) {
		state->closed_tally = tally;
		channel->tally = kept;
	}
}

void kw_tally_free(struct kw_tally *tally)
{
	kw_sparse_free(tally, TALLY_SIZE);
}

void kw_histogram_set(struct kw_bdev *bdev, struct kw_histogram_shape shape)
{
	struct kw_bdev_state *state = bdev->state;
	struct kw_histogram_shape old = state->histogram_shape;

	if (shape.io_types == old.io_types && shape.granularity == old.granularity &&
	    shape.first_row == old.first_row && shape.last_row == old.last_row)
		return;
	shape.serial = old.serial + 1;
	state->histogram_shape = shape;
	kw_channels_alert(state);
}

static void add_tally(struct kw_histogram *sum, const struct kw_tally *tally)
{
	if (!is_current(tally, sum->shape))
		return;
	for (size_t i = 0; i < kw_histogram_size(sum->shape); i++)
		sum->counts[i] += kw_counter_get(&tally->buckets[i]);
}

struct kw_histogram *kw_histogram_read(struct kw_bdev *bdev, struct kw_error *err)
{
	struct kw_bdev_state *state = bdev->state;
	struct kw_histogram_shape shape = state->histogram_shape;
	const struct kw_channel *channel;

	if (!shape.io_types) {
		kw_error_set(err, KW_RPC_INTERNAL_ERROR,
			     "bdev '%s' keeps no histogram; start one with bdev_enable_histogram",
			     bdev->info.name);
		return NULL;
	}
	struct kw_histogram *sum =
		calloc(1, sizeof(*sum) + kw_histogram_size(shape) * sizeof(sum->counts[0]));

	if (!sum) {
		kw_error_set(err, -ENOMEM, "no memory for a histogram");
		return NULL;
	}
	sum->shape = shape;
	pthread_mutex_lock(&state->channels_lock);
	add_tally(sum, state->closed_tally);
	TAILQ_FOREACH(channel, &state->channels, link)
		add_tally(sum, channel->tally);
	pthread_mutex_unlock(&state->channels_lock);
	return sum;
}

/* Live upgrade. Each process measures its own clock, so their rows may begin and end apart. */

json_t *kw_histogram_pack(struct kw_bdev *bdev, struct kw_parcel *parcel, struct kw_error *err)
{
	struct kw_histogram_shape shape = bdev->state->histogram_shape;
	size_t first = 0;
	size_t end = kw_histogram_size(shape);

	if (!shape.io_types)
		return json_null();
	struct kw_histogram *sum = kw_histogram_read(bdev, err);

	if (!sum)
		return NULL;
	while (end > 0 && sum->counts[end - 1] == 0)
		end--;
	while (first < end && sum->counts[first] == 0)
		first++;
	json_t *packed = json_null();

	if (first < end)
		packed = json_pack("{si si so}", "granularity", shape.granularity, "first_bucket",
				   (int)first + (shape.first_row << shape.granularity), "counts",
				   kw_parcel_put_bytes(parcel, &sum->counts[first],
						       (end - first) * sizeof(sum->counts[0])));
	free(sum);
	return packed;
}

int kw_histogram_unpack(struct kw_bdev *bdev, json_t *packed, const struct kw_parcel *parcel)
{
	struct kw_bdev_state *state = bdev->state;
	struct kw_histogram_shape shape = state->histogram_shape;
	int64_t last = (int64_t)kw_histogram_size(shape) - 1;
	int granularity;
	int first;
	size_t length;
	const char *counts = kw_parcel_bytes(parcel, json_object_get(packed, "counts"), &length);

	if (!counts || json_unpack(packed, "{si si}", "granularity", &granularity, "first_bucket",
				   &first) != 0)
		return -1;
	if (!shape.io_types || granularity != shape.granularity)
		return 0;
	pthread_mutex_lock(&state->channels_lock);
	struct kw_tally *_Atomic tally = state->closed_tally;
	int64_t bucket = (int64_t)first - (shape.first_row << shape.granularity);

	state->closed_tally = prepare(&tally, shape);
	for (size_t at = 0; tally && at + sizeof(uint64_t) <= length; at += sizeof(uint64_t)) {
		int64_t place = KW_MAX(bucket, 0);
		uint64_t count;

		memcpy(&count, counts + at, sizeof(count));
		kw_counter_add(&state->closed_tally->buckets[KW_MIN(place, last)], count);
		bucket++;
	}
	pthread_mutex_unlock(&state->channels_lock);
	return 0;
}

uint64_t kw_histogram_count_up_to(const struct kw_histogram *histogram, uint64_t ticks)
{
	size_t last = kw_histogram_bucket(histogram->shape, ticks);
	uint64_t count = 0;

	for (size_t i = 0; i <= last; i++)
		count += histogram->counts[i];
	return count;
}

/*
 * Reads and resets what the channels count, without asking their reactors: an embedded one might
 * never answer.
 */
#include "bdev/layer.h"

#include <stdio.h>
#include <string.h>

static const struct kw_io_stats nothing;

static void add_since(kw_counter *total, const kw_counter *now, const kw_counter *then)
{
	kw_counter_add(total, kw_counter_get(now) - kw_counter_get(then));
}

static void add_extremes(struct kw_kind_stats *total, const struct kw_kind_stats *part)
{
	uint64_t max_ticks = kw_counter_get(&part->max_ticks);
	uint64_t min_ticks = kw_counter_get(&part->min_ticks);

	if (max_ticks > total->max_ticks)
		kw_counter_set(&total->max_ticks, max_ticks);
	if (min_ticks != 0 && (min_ticks < total->min_ticks || total->min_ticks == 0))
		kw_counter_set(&total->min_ticks, min_ticks);
}

static void add_stats(struct kw_io_stats *total, const struct kw_io_stats *now,
		      const struct kw_io_stats *then)
{
	for (int i = 0; i < KW_STAT_KINDS; i++) {
		struct kw_kind_stats *kind = &total->kinds[i];

		add_since(&kind->ops, &now->kinds[i].ops, &then->kinds[i].ops);
		add_since(&kind->blocks, &now->kinds[i].blocks, &then->kinds[i].blocks);
		add_since(&kind->ticks, &now->kinds[i].ticks, &then->kinds[i].ticks);
		add_extremes(kind, &now->kinds[i]);
	}
	add_since(&total->errors, &now->errors, &then->errors);
}

/* Copies the sums that `reset` names. */
static void copy_sums(struct kw_io_stats *to, const struct kw_io_stats *from, unsigned int reset)
{
	for (int i = 0; i < KW_STAT_KINDS && (reset & KW_RESET_SUMS); i++) {
		kw_counter_set(&to->kinds[i].ops, kw_counter_get(&from->kinds[i].ops));
		kw_counter_set(&to->kinds[i].blocks, kw_counter_get(&from->kinds[i].blocks));
		kw_counter_set(&to->kinds[i].ticks, kw_counter_get(&from->kinds[i].ticks));
	}
	if (reset & KW_RESET_ERRORS)
		kw_counter_set(&to->errors, kw_counter_get(&from->errors));
}

/* A reactor that stores at the same moment leaves the latency of an I/O that has just ended. */
static void clear_extremes(struct kw_io_stats *stats, unsigned int reset)
{
	for (int i = 0; i < KW_STAT_KINDS && (reset & KW_RESET_EXTREMES); i++) {
		kw_counter_set(&stats->kinds[i].max_ticks, 0);
		kw_counter_set(&stats->kinds[i].min_ticks, 0);
	}
}

/* Reads each counter once, so that no I/O falls between a report and its reset. */
static void collect_channel(struct kw_channel *channel, struct kw_io_stats *total,
			    unsigned int reset)
{
	struct kw_io_stats now = {0};

	add_stats(&now, &channel->stats, &nothing);
	add_stats(total, &now, &channel->stats_at_reset);
	copy_sums(&channel->stats_at_reset, &now, reset);
	clear_extremes(&channel->stats, reset);
}

static void reset_closed(struct kw_bdev_state *state, unsigned int reset)
{
	copy_sums(&state->closed_stats, &nothing, reset);
	clear_extremes(&state->closed_stats, reset);
}

static void collect_total(struct kw_bdev_state *state, struct kw_io_stats *total,
			  unsigned int reset)
{
	struct kw_channel *channel;

	pthread_mutex_lock(&state->channels_lock);
	add_stats(total, &state->closed_stats, &nothing);
	reset_closed(state, reset);
	TAILQ_FOREACH(channel, &state->channels, link)
		collect_channel(channel, total, reset);
	pthread_mutex_unlock(&state->channels_lock);
}

void kw_stats_keep(struct kw_channel *channel)
{
	collect_channel(channel, &channel->public.bdev->state->closed_stats, 0);
}

/* Live upgrade. The bytes are the structure, so a new counter goes at its end. */

static_assert(offsetof(struct kw_io_stats, errors) == 160,
	      "a live upgrade passes these as they are, so add only at the end");

json_t *kw_stats_pack(struct kw_bdev *bdev, struct kw_parcel *parcel)
{
	struct kw_io_stats total = {0};

	collect_total(bdev->state, &total, 0);
	bool has_counted = total.errors > 0;

	for (int i = 0; i < KW_STAT_KINDS; i++)
		has_counted |= total.kinds[i].ops > 0;
	return has_counted ? kw_parcel_put_bytes(parcel, &total, sizeof(total)) : json_null();
}

int kw_stats_unpack(struct kw_bdev *bdev, json_t *packed, const struct kw_parcel *parcel)
{
	struct kw_bdev_state *state = bdev->state;
	struct kw_io_stats total = {0};
	size_t length;
	const void *bytes = kw_parcel_bytes(parcel, packed, &length);

	if (!bytes)
		return -1;
	memcpy(&total, bytes, KW_MIN(length, sizeof(total)));
	pthread_mutex_lock(&state->channels_lock);
	add_stats(&state->closed_stats, &total, &nothing);
	pthread_mutex_unlock(&state->channels_lock);
	return 0;
}

/* Reports */

static void put_number(json_t *object, const char *prefix, const char *word, const char *suffix,
		       uint64_t value)
{
	char key[32];

	snprintf(key, sizeof(key), "%s%s%s", prefix, word, suffix);
	json_object_set_new(object, key, json_integer((json_int_t)(value & INT64_MAX)));
}

static void put_stats(json_t *object, const struct kw_io_stats *stats, uint32_t block_size)
{
	static const char *const verbs[] = {"read", "write", "unmap", "copy"};
	static const char *const participles[] = {"read", "written", "unmapped", "copied"};
	json_t *errors = json_object();

	for (size_t i = 0; i < KW_COUNT_OF(verbs); i++) {
		const struct kw_kind_stats *kind = &stats->kinds[i];

		put_number(object, "bytes_", participles[i], "", kind->blocks * block_size);
		put_number(object, "num_", verbs[i], "_ops", kind->ops);
		put_number(object, "", verbs[i], "_latency_ticks", kind->ticks);
		put_number(object, "max_", verbs[i], "_latency_ticks", kind->max_ticks);
		put_number(object, "min_", verbs[i], "_latency_ticks", kind->min_ticks);
	}
	if (stats->errors > 0)
		put_number(errors, "", "failed", "", stats->errors);
	json_object_set_new(object, "io_error", errors);
}

void kw_stats_report_total(struct kw_bdev *bdev, json_t *object, unsigned int reset)
{
	struct kw_io_stats total = {0};

	collect_total(bdev->state, &total, reset);
	put_stats(object, &total, bdev->info.block_size);
}

void kw_stats_report_channels(struct kw_bdev *bdev, json_t *array, unsigned int reset)
{
	struct kw_bdev_state *state = bdev->state;
	struct kw_channel *channel;

	pthread_mutex_lock(&state->channels_lock);
	reset_closed(state, reset);
	TAILQ_FOREACH(channel, &state->channels, link) {
		json_t *object = json_pack("{s:I}", "thread_id", (json_int_t)channel->reactor_id);
		struct kw_io_stats stats = {0};

		collect_channel(channel, &stats, reset);
		put_stats(object, &stats, bdev->info.block_size);
		json_array_append_new(array, object);
	}
	pthread_mutex_unlock(&state->channels_lock);
}

void kw_stats_reset(struct kw_bdev *bdev, unsigned int reset)
{
	struct kw_io_stats unused = {0};

	collect_total(bdev->state, &unused, reset);
}

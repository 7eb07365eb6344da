/* The metrics of bdevs. */
#include "bdev/layer.h"
#include "bdev/meter.h"

#include <stdlib.h>
#include <string.h>

static void add_type(struct kw_type_meter *total, const struct kw_type_meter *part)
{
	uint64_t ended = kw_counter_get(&part->ended);

	if (ended == 0)
		return;
	kw_counter_add(&total->ended, ended);
	kw_counter_add(&total->errors, kw_counter_get(&part->errors));
	kw_counter_add(&total->blocks, kw_counter_get(&part->blocks));
	kw_counter_add(&total->ticks, kw_counter_get(&part->ticks));
	for (size_t i = 0; i < KW_LATENCY_BUCKETS; i++)
		kw_counter_add(&total->buckets[i], kw_counter_get(&part->buckets[i]));
}

static void add_meter(struct kw_meter *total, const struct kw_meter *part)
{
	for (size_t type = 0; part && type < KW_METERED_TYPES; type++)
		add_type(&total->types[type], &part->types[type]);
}

void kw_meter_keep(struct kw_meter **kept, struct kw_meter **closing)
{
	if (*kept) {
		add_meter(*kept, *closing);
	} else {
		*kept = *closing;
		*closing = NULL;
	}
}

static void add_channels(struct kw_meter *total, struct kw_bdev_state *state)
{
	const struct kw_channel *channel;

	pthread_mutex_lock(&state->channels_lock);
	add_meter(total, state->closed_meter);
	TAILQ_FOREACH(channel, &state->channels, link)
		add_meter(total, channel->meter);
	pthread_mutex_unlock(&state->channels_lock);
}

/* Live upgrade. The bytes are a `struct kw_type_meter`: one of another size starts from zero. */

json_t *kw_meter_pack(const struct kw_bdev *bdev, struct kw_parcel *parcel)
{
	struct kw_meter total = {0};
	json_t *packed = json_null();

	add_channels(&total, bdev->state);
	for (size_t type = 0; type < KW_METERED_TYPES; type++) {
		const struct kw_type_meter *counts = &total.types[type];

		if (counts->ended == 0)
			continue;
		if (json_is_null(packed))
			packed = json_object();
		if (json_object_set_new(packed, kw_io_type_names[type],
					kw_parcel_put_bytes(parcel, counts, sizeof(*counts))) !=
		    0) {
			json_decref(packed);
			return NULL;
		}
	}
	return packed;
}

int kw_meter_unpack(const struct kw_bdev *bdev, json_t *packed, const struct kw_parcel *parcel)
{
	struct kw_meter *meter = calloc(1, sizeof(*meter));

	if (!meter)
		return -1;
	for (size_t type = 0; type < KW_METERED_TYPES; type++) {
		size_t length;
		const void *bytes = kw_parcel_bytes(
			parcel, json_object_get(packed, kw_io_type_names[type]), &length);

		if (bytes && length == sizeof(meter->types[type]))
			memcpy(&meter->types[type], bytes, length);
	}
	pthread_mutex_lock(&bdev->state->channels_lock);
	kw_meter_keep(&bdev->state->closed_meter, &meter);
	pthread_mutex_unlock(&bdev->state->channels_lock);
	free(meter);
	return 0;
}

enum column {
	OPERATIONS,
	BYTES,
	ERRORS,
	BUCKETS,
	TICKS = BUCKETS + KW_LATENCY_BUCKETS,
	COLUMNS,
};

static void add_row(struct kw_metric_rows *rows, const struct kw_bdev_info *info,
		    enum kw_io_type type, const struct kw_type_meter *counts)
{
	uint64_t numbers[COLUMNS] = {
		[BYTES] = type == KW_IO_FLUSH ? 0 : counts->blocks * info->block_size,
		[ERRORS] = counts->errors,
		[TICKS] = counts->ticks,
	};

	for (size_t i = 0; i < KW_LATENCY_BUCKETS; i++) {
		numbers[BUCKETS + i] = counts->buckets[i];
		numbers[OPERATIONS] += numbers[BUCKETS + i];
	}
	kw_metric_row(rows, (const char *[]){info->name, kw_io_type_names[type]}, numbers);
}

static void add_bdev(struct kw_metric_rows *rows, const struct kw_bdev *bdev)
{
	struct kw_meter total = {0};

	add_channels(&total, bdev->state);
	for (enum kw_io_type type = KW_IO_READ; type < KW_METERED_TYPES; type++) {
		if (type == KW_IO_READ || type == KW_IO_WRITE || total.types[type].ended > 0)
			add_row(rows, &bdev->info, type, &total.types[type]);
	}
}

static void collect(struct kw_metric_rows *rows)
{
	for (const struct kw_bdev *bdev = kw_bdev_next(NULL); bdev; bdev = kw_bdev_next(bdev))
		add_bdev(rows, bdev);
}

static const struct kw_metric metrics[] = {
	{"keelway_bdev_operations_total", KW_METRIC_COUNTER, "Operations that succeeded."},
	{"keelway_bdev_bytes_total", KW_METRIC_COUNTER, "Bytes in the operations that succeeded."},
	{"keelway_bdev_errors_total", KW_METRIC_COUNTER, "Operations that failed."},
	{"keelway_bdev_latency_seconds", KW_METRIC_LATENCY,
	 "Time from submission to completion of the operations that succeeded."},
	{0},
};

static struct kw_metric_table bdev_table = {{"bdev", "operation"}, metrics, collect};

KW_METRICS_REGISTER(bdev_table)

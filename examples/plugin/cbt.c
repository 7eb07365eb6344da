/*
 * Changed-block tracking: a bdev on top of another that remembers which parts have been written,
 * so that a backup need copy only those. The map is in memory, so at first everything has changed.
 * It gives no `storage_id`, so a live upgrade, which would lose the map, is refused.
 */
#include <errno.h>
#include <keelway/bdev.h>
#include <stdatomic.h>
#include <stdlib.h>

struct tracker {
	uint64_t chunk_size;
	uint64_t chunk_count;
	atomic_bool *is_clean; /* For each chunk. Every reactor writes here, hence the atomics. */
};

/* The I/O path, on reactors */

static enum keelway_status submit(struct keelway_channel *channel, struct keelway_io *io)
{
	return KEELWAY_FORWARD;
}

/* Marks afterwards, or a backup could clear the mark and copy the old data. A failure marks too. */
static enum keelway_status returned(struct keelway_io *io, enum keelway_status status)
{
	struct tracker *tracker =
		keelway_bdev_context(keelway_channel_bdev(keelway_io_channel(io)));
	uint64_t end = keelway_io_offset(io) + keelway_io_length(io);

	if (keelway_io_get_type(io) == KEELWAY_IO_READ)
		return status;
	for (uint64_t chunk = keelway_io_offset(io) / tracker->chunk_size;
	     chunk < tracker->chunk_count && chunk * tracker->chunk_size < end; chunk++)
		atomic_store_explicit(&tracker->is_clean[chunk], false, memory_order_release);
	return status;
}

/* Control code */

static void destroy(void *context)
{
	struct tracker *tracker = context;

	free(tracker->is_clean);
	free(tracker);
}

static const struct keelway_bdev_ops ops = {
	.product_name = "Changed-block tracker",
	.submit = submit,
	.returned = returned,
	.destroy = destroy,
};

static uint64_t size_of(const struct keelway_bdev *bdev)
{
	return keelway_bdev_block_count(bdev) * keelway_bdev_block_size(bdev);
}

static json_t *create_tracker(const struct keelway_call *call, struct keelway_error *err)
{
	struct tracker *tracker = calloc(1, sizeof(*tracker));
	const struct keelway_bdev_spec spec = {
		.ops = &ops,
		.context = tracker,
		.name = keelway_arg_string(call, "name"),
		.base_name = keelway_arg_string(call, "base_bdev"),
		/* Whatever the base can do. */
		.compare_and_write_blocks = UINT32_MAX,
		.can_fua = true,
		.can_unmap = true,
		.unmap_zeroes = true,
		.can_write_zeroes = true,
	};
	struct keelway_bdev *bdev = tracker ? keelway_bdev_create(call, &spec, err) : NULL;

	if (!bdev) {
		free(tracker);
		return NULL;
	}
	/* Nobody can open the bdev until this handler returns. */
	tracker->chunk_size = keelway_arg_uint(call, "chunk_kib") * 1024;
	tracker->chunk_count = (size_of(bdev) + tracker->chunk_size - 1) / tracker->chunk_size;
	tracker->is_clean = calloc(tracker->chunk_count, sizeof(*tracker->is_clean));
	if (tracker->is_clean)
		return json_string(keelway_bdev_name(bdev));
	keelway_bdev_delete(bdev);
	keelway_fail(err, -ENOMEM, "the map is too large; give a greater chunk_kib");
	return NULL;
}

static json_t *delete_tracker(const struct keelway_call *call, struct keelway_error *err)
{
	struct keelway_bdev *bdev = keelway_bdev_find(keelway_arg_string(call, "name"), &ops, err);

	if (!bdev)
		return NULL;
	keelway_bdev_delete(bdev);
	return json_true();
}

/* If the base has grown beyond the map, the new part always counts as changed. */
static bool has_changed(struct tracker *tracker, uint64_t offset, bool reset)
{
	uint64_t chunk = offset / tracker->chunk_size;

	if (chunk >= tracker->chunk_count)
		return true;
	return !(reset ? atomic_exchange(&tracker->is_clean[chunk], true)
		       : atomic_load(&tracker->is_clean[chunk]));
}

static json_t *get_changes(const struct keelway_call *call, struct keelway_error *err)
{
	struct keelway_bdev *bdev = keelway_bdev_find(keelway_arg_string(call, "name"), &ops, err);

	if (!bdev)
		return NULL;

	struct tracker *tracker = keelway_bdev_context(bdev);
	bool reset = keelway_arg_bool(call, "reset");
	uint64_t size = size_of(bdev);
	json_t *ranges = json_array();

	for (uint64_t at = 0; at < size; at += tracker->chunk_size) {
		uint64_t start = at;

		while (at < size && has_changed(tracker, at, reset))
			at += tracker->chunk_size;

		json_int_t length = (json_int_t)((at < size ? at : size) - start);

		if (length > 0)
			json_array_append_new(ranges,
					      json_pack("{s:I, s:I}", "offset", (json_int_t)start,
							"length", length));
	}
	return ranges;
}

static const struct keelway_param create_params[] = {
	{"base_bdev", KEELWAY_PARAM_STRING, "#1", "The bdev to track", .required = true},
	{"name", KEELWAY_PARAM_STRING, "#2", "Name of the new bdev", .required = true},
	{"chunk_kib", KEELWAY_PARAM_UINT, "-c", "How much one mark covers, in KiB",
	 .fallback = "1024", .min = 4, .max = 1 << 20},
	{0},
};

static const struct keelway_param delete_params[] = {
	{"name", KEELWAY_PARAM_STRING, "#1", "Name of the tracker", .required = true},
	{0},
};

static const struct keelway_param changes_params[] = {
	{"name", KEELWAY_PARAM_STRING, "#1", "Name of the tracker", .required = true},
	{"reset", KEELWAY_PARAM_BOOL, "-r", .help = "Forget these changes, as a backup begins"},
	{0},
};

static const struct keelway_method methods[] = {
	{"bdev_cbt_create", "Track the changes to a bdev", "The new bdev's name", create_params,
	 KEELWAY_PRINT_STRING, create_tracker},
	{"bdev_cbt_delete", "Delete a tracker", .params = delete_params, .handler = delete_tracker},
	{"bdev_cbt_get_changes", "List what has changed", "`[{offset, length}]`, in bytes",
	 changes_params, KEELWAY_PRINT_JSON, get_changes},
	{0},
};

static const struct keelway_module module = {.name = "cbt", .methods = methods};

KEELWAY_MODULE(module);

/* For test/chaos: measures the heap, and plants the faults that its judge must catch. */
#include <fcntl.h>
#include <keelway/bdev.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define SPARED_IN_A_ROW 4
#define CACHE_BYTES (1 << 20)
#define LEAKED_BYTES (64 << 10)

/* A sanitizer has an allocator of its own. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
size_t __sanitizer_get_current_allocated_bytes(void) __attribute__((weak));

static json_t *get_heap_bytes(const struct keelway_call *call, struct keelway_error *err)
{
	if (__sanitizer_get_current_allocated_bytes)
		return json_integer((json_int_t)__sanitizer_get_current_allocated_bytes());
	struct mallinfo2 heap = mallinfo2();
	size_t bytes = heap.uordblks + heap.hblkhd;

	return json_integer((json_int_t)bytes);
}

static bool is_victim(struct keelway_io *io, enum keelway_io_type type)
{
	static atomic_uint seen;

	return keelway_io_get_type(io) == type && ++seen % (SPARED_IN_A_ROW + 1) == 0;
}

static enum keelway_status drop(struct keelway_channel *channel, struct keelway_io *io)
{
	return is_victim(io, KEELWAY_IO_WRITE) ? KEELWAY_OK : KEELWAY_FORWARD;
}

static enum keelway_status misdirect(struct keelway_channel *channel, struct keelway_io *io)
{
	if (!is_victim(io, KEELWAY_IO_WRITE))
		return KEELWAY_FORWARD;
	return keelway_io_redirect(io, 0, NULL, 0);
}

/* Serves some reads from a cache that some writes pass by. */
static enum keelway_status serve_stale(struct keelway_channel *channel, struct keelway_io *io)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static char cache[CACHE_BYTES];
	bool is_read = keelway_io_get_type(io) == KEELWAY_IO_READ;
	uint64_t offset = keelway_io_offset(io);
	int count = 0;

	if (offset + keelway_io_length(io) > sizeof(cache) ||
	    !is_victim(io, is_read ? KEELWAY_IO_READ : KEELWAY_IO_WRITE))
		return KEELWAY_FORWARD;
	const struct iovec *data = keelway_io_data(io, &count);

	pthread_mutex_lock(&lock);
	for (int i = 0; i < count; i++) {
		if (is_read)
			memcpy(data[i].iov_base, cache + offset, data[i].iov_len);
		else
			memcpy(cache + offset, data[i].iov_base, data[i].iov_len);
		offset += data[i].iov_len;
	}
	pthread_mutex_unlock(&lock);
	return is_read ? KEELWAY_OK : KEELWAY_FORWARD;
}

static enum keelway_status fail(struct keelway_channel *channel, struct keelway_io *io)
{
	return is_victim(io, KEELWAY_IO_WRITE) ? KEELWAY_IO_ERROR : KEELWAY_FORWARD;
}

/* Each audit reads block 0. The memory stays reachable, so that only the audit can find it. */
static enum keelway_status leak(struct keelway_channel *channel, struct keelway_io *io)
{
	static void *_Atomic newest;

	if (keelway_io_get_type(io) != KEELWAY_IO_READ || keelway_io_offset(io) != 0)
		return KEELWAY_FORWARD;
	void **lost = malloc(LEAKED_BYTES);

	if (lost)
		*lost = atomic_exchange(&newest, lost);
	open("/dev/null", O_RDONLY | O_CLOEXEC);
	return KEELWAY_FORWARD;
}

static const struct keelway_bdev_ops saboteurs[] = {
	{.product_name = "drop", .submit = drop},
	{.product_name = "misdirect", .submit = misdirect},
	{.product_name = "stale", .submit = serve_stale},
	{.product_name = "fail", .submit = fail},
	{.product_name = "leak", .submit = leak},
};

static json_t *sabotage(const struct keelway_call *call, struct keelway_error *err)
{
	struct keelway_bdev_spec spec = {
		.name = "Saboteur",
		.ops = saboteurs,
		.base_name = keelway_arg_string(call, "base"),
		.can_unmap = true,
		.unmap_zeroes = true,
		.can_write_zeroes = true,
		.storage_id = "",
	};

	while (strcmp(spec.ops->product_name, keelway_arg_string(call, "fault")) != 0)
		spec.ops++;
	return keelway_bdev_create(call, &spec, err) ? json_string(spec.name) : NULL;
}

static const struct keelway_param sabotage_params[] = {
	{"base", KEELWAY_PARAM_STRING, .required = true},
	{"fault", KEELWAY_PARAM_STRING, .required = true,
	 .choices = "drop misdirect stale fail leak"},
	{0},
};

static const struct keelway_method methods[] = {
	{"chaos_get_heap_bytes", .handler = get_heap_bytes},
	{"chaos_sabotage", .params = sabotage_params, .handler = sabotage},
	{0},
};

static const struct keelway_module module = {.name = "chaos", .methods = methods};

KEELWAY_MODULE(module);

/* Uses bdevs as a front end does, from an embedded reactor. */
#pragma once

#include "bdev/backend.h"
#include "embedded.h"

#define PATIENCE_MS 30000
#define MAX_SEGMENTS 40

static inline int enter_runtime(void **state)
{
	kw_control_lock();
	kw_rpc_enter_runtime();
	kw_control_unlock();
	return 0;
}

/* Steals `params`. */
static inline void call(const char *method, json_t *params)
{
	struct kw_error err;
	json_t *result = kw_rpc_call(method, params, &err);

	if (!result)
		fail_msg("%s: %s", method, err.message);
	json_decref(result);
	json_decref(params);
}

static inline void poll_until(const bool *flag)
{
	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(PATIENCE_MS);

	while (!*flag) {
		assert_true(kw_ticks() < deadline);
		kw_reactor_wait(deadline);
	}
}

struct user {
	struct kw_bdev_handle *handle;
	struct kw_bdev_channel *channel;
	struct kw_task closed;
	bool has_closed;
};

static inline void note_closed(struct kw_task *task)
{
	KW_CONTAINER_OF(task, struct user, closed)->has_closed = true;
}

static inline struct user open_user(const char *name)
{
	struct user user = {.closed.run = note_closed};
	struct kw_error err;

	kw_control_lock();
	user.handle = kw_bdev_open(name, &(struct kw_bdev_user){0}, &err);
	kw_control_unlock();
	assert_non_null(user.handle);
	user.channel = kw_bdev_channel_open(user.handle, &err);
	assert_non_null(user.channel);
	return user;
}

static inline void finish_closing(struct user *user)
{
	poll_until(&user->has_closed);
	kw_control_lock();
	kw_bdev_close(user->handle);
	kw_control_unlock();
}

static inline void close_user(struct user *user)
{
	kw_bdev_channel_close(user->channel, &user->closed);
	finish_closing(user);
}

struct job {
	struct kw_io io;
	struct iovec segments[MAX_SEGMENTS];
	bool is_over;
	kw_status status;
};

static inline void end_job(struct kw_io *io, kw_status status)
{
	struct job *job = KW_CONTAINER_OF(io, struct job, io);

	assert_false(job->is_over);
	job->is_over = true;
	job->status = status;
}

/* `buffer` is for a read or a write. */
static inline void describe_job(struct job *job, const struct user *user, enum kw_io_type type,
				uint64_t offset_blocks, uint64_t block_count, void *buffer)
{
	job->is_over = false;
	job->segments[0].iov_base = buffer;
	job->segments[0].iov_len = block_count * user->channel->bdev->info.block_size;
	job->io = (struct kw_io){
		.type = type,
		.iov = buffer ? job->segments : NULL,
		.iov_count = buffer != NULL,
		.offset_blocks = offset_blocks,
		.block_count = block_count,
		.done = end_job,
	};
}

static inline void start_job(struct job *job, const struct user *user)
{
	kw_status status = kw_bdev_submit(user->channel, &job->io);

	assert_false(job->is_over);
	if (status != KW_STATUS_PENDING)
		end_job(&job->io, status);
}

static inline kw_status run_job(struct job *job, const struct user *user)
{
	start_job(job, user);
	poll_until(&job->is_over);
	return job->status;
}

static inline kw_status run_io(const struct user *user, enum kw_io_type type, uint16_t flags,
			       uint64_t offset_blocks, uint64_t block_count, void *buffer)
{
	struct job job;

	describe_job(&job, user, type, offset_blocks, block_count, buffer);
	job.io.flags = flags;
	return run_job(&job, user);
}

/* Random I/O, checked against a copy of what the disk should hold */

/* Each segment is an allocation of its own, so that AddressSanitizer sees any overrun. */
static inline void add_segment(struct job *job, size_t length, size_t misalignment)
{
	void *memory = NULL;

	assert_int_equal(posix_memalign(&memory, KW_PAGE_SIZE, misalignment + length + !length), 0);
	job->segments[job->io.iov_count++] = (struct iovec){(char *)memory + misalignment, length};
}

static inline void free_segments(const struct job *job)
{
	for (unsigned int i = 0; i < job->io.iov_count; i++) {
		char *base = job->segments[i].iov_base;

		free(base - (uintptr_t)base % (size_t)KW_PAGE_SIZE);
	}
}

/* Some lists are wholly aligned, some wholly ragged, and some segments empty. */
static inline void add_random_segments(struct job *job, uint64_t *generator, size_t length)
{
	static const uint32_t units[] = {1, 4, 512, 4096};
	uint32_t unit = units[random_below(generator, KW_COUNT_OF(units))];
	uint32_t count = 1 + random_below(generator, random_below(generator, 2) ? 3 : MAX_SEGMENTS);
	uint32_t raggedness = random_below(generator, 3);

	job->io.iov = job->segments;
	for (; count > 0; count--) {
		size_t part = random_below(generator, 2 * length / count / unit + 2) * (size_t)unit;
		bool is_ragged = random_below(generator, 4) < raggedness * raggedness;

		part = count == 1 ? length : KW_MIN(part, length);
		add_segment(job, part, is_ragged ? random_below(generator, KW_PAGE_SIZE) : 0);
		length -= part;
	}
}

/* Describes an I/O within the range, and applies it to `expected`, which is the whole disk. */
static inline void draw_job(struct job *job, const struct user *user, uint64_t *generator,
			    uint32_t first_block, uint32_t blocks, uint8_t *expected)
{
	static const enum kw_io_type types[] = {KW_IO_READ,  KW_IO_READ,  KW_IO_WRITE,
						KW_IO_WRITE, KW_IO_UNMAP, KW_IO_WRITE_ZEROES};
	const struct kw_bdev_info *info = kw_bdev_handle_info(user->handle);
	enum kw_io_type type = types[random_below(generator, KW_COUNT_OF(types))];
	uint32_t most = random_below(generator, 2) ? blocks : KW_MIN(blocks, 9);
	uint32_t count = 1 + random_below(generator, most);
	uint64_t offset = first_block + random_below(generator, blocks - count + 1);
	uint8_t *place = expected + offset * info->block_size;
	size_t length = (size_t)count * info->block_size;

	if (type == KW_IO_UNMAP && !info->unmap_zeroes)
		type = KW_IO_WRITE_ZEROES;
	describe_job(job, user, type, offset, count, NULL);
	if (random_below(generator, 8) == 0)
		job->io.flags |= KW_IO_FUA;
	if (type == KW_IO_WRITE_ZEROES && random_below(generator, 2))
		job->io.flags |= KW_IO_MAY_UNMAP;
	if (type != KW_IO_READ && type != KW_IO_WRITE) {
		memset(place, 0, length);
		return;
	}
	add_random_segments(job, generator, length);
	if (type == KW_IO_WRITE) {
		random_fill(generator, place, length);
		kw_iov_scatter(&(struct kw_iov_cursor){.iov = job->segments}, place, length);
	}
}

/* After a read the segments hold the disk's bytes, and after a write they still do. */
static inline void check_job(const struct job *job, const uint8_t *expected)
{
	const uint8_t *place = expected + kw_io_offset_bytes(&job->io);

	assert_true(job->is_over);
	assert_int_equal(job->status, NVME_SC_SUCCESS);
	for (unsigned int i = 0; i < job->io.iov_count; i++) {
		assert_true(memcmp(job->segments[i].iov_base, place, job->segments[i].iov_len) ==
			    0);
		place += job->segments[i].iov_len;
	}
	free_segments(job);
}

/* Random I/O, several at a time, on a disk that starts as zeros. Returns what it should now hold.
 */
static inline uint8_t *exercise(const struct user *user, unsigned int rounds)
{
	const struct kw_bdev_info *info = kw_bdev_handle_info(user->handle);
	uint8_t *expected = calloc(info->block_count, info->block_size);
	uint64_t generator = random_seed();
	struct job jobs[4];
	uint32_t share = info->block_count / KW_COUNT_OF(jobs);

	while (rounds-- > 0) {
		for (uint32_t i = 0; i < KW_COUNT_OF(jobs); i++) {
			draw_job(&jobs[i], user, &generator, i * share, share, expected);
			start_job(&jobs[i], user);
		}
		for (size_t i = 0; i < KW_COUNT_OF(jobs); i++) {
			poll_until(&jobs[i].is_over);
			check_job(&jobs[i], expected);
		}
	}
	return expected;
}

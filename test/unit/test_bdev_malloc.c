/* The RAM disk: its bytes, its loans, and its stripe locks between two reactors. */
#include "bdev/malloc/uncached_copy.h"
#include "bdev_user.h"

#define BLOCK_SIZE 4096
#define STRIPE_BLOCKS 16
/* The blocks that both reactors use lie across the end of a stripe. */
#define FIRST_SHARED (STRIPE_BLOCKS - 2)
#define SHARED_BLOCKS 4
#define ROUNDS 5000

static void create_disk(uint32_t block_size, uint32_t blocks)
{
	call("bdev_malloc_create", json_pack("{s:s, s:i, s:i}", "name", "Ram", "block_size",
					     (int)block_size, "num_blocks", (int)blocks));
}

static void delete_disk(struct user *user)
{
	close_user(user);
	call("bdev_malloc_delete", json_pack("{s:s}", "name", "Ram"));
}

static void random_io_leaves_the_right_bytes(void **state)
{
	static const uint32_t block_sizes[] = {512, 1536, 4096, KW_BDEV_BLOCK_SIZE_MAX};

	for (size_t i = 0; i < KW_COUNT_OF(block_sizes); i++) {
		uint32_t size = block_sizes[i];
		uint32_t blocks = 3 * KW_MIB / size;

		create_disk(size, blocks);

		struct user user = open_user("Ram");
		uint8_t *expected = exercise(&user, 40);

		for (uint64_t block = 0; block < blocks; block++) {
			const void *loan = kw_bdev_borrow(user.channel, block, 1);

			assert_true(memcmp(loan, expected + block * size, size) == 0);
			kw_bdev_end_loan(user.channel, block, 1, true);
		}
		free(expected);
		delete_disk(&user);
	}
}

static void an_uncached_copy_takes_any_alignment_and_length(void **state)
{
	_Alignas(KW_CACHE_LINE) char actual[8 * KW_CACHE_LINE];
	char expected[sizeof(actual)];
	char source[sizeof(actual)];

	for (size_t i = 0; i < sizeof(source); i++)
		source[i] = (char)(1 + i % 251);
	for (size_t start = 0; start <= KW_CACHE_LINE; start++) {
		for (size_t first = 0; first <= (size_t)3 * KW_CACHE_LINE; first++) {
			const struct iovec iov[] = {{source, first}, {source + first, 200}};
			struct kw_iov_cursor cursor = {.iov = iov};
			size_t length = first + 150;

			memset(actual, 0, sizeof(actual));
			memset(expected, 0, sizeof(expected));
			memcpy(expected + start, source, length);
			kw_gather_uncached(actual + start, &cursor, length);
			assert_memory_equal(actual, expected, sizeof(actual));
			assert_ptr_equal(kw_iov_take(&cursor, 1).iov_base, source + length);
		}
	}
}

static void closing_a_channel_cancels_only_its_own_zeroing(void **state)
{
	const uint32_t blocks = 2048;
	struct user users[2];
	struct job jobs[2];

	create_disk(BLOCK_SIZE, blocks);
	for (size_t i = 0; i < 2; i++) {
		users[i] = open_user("Ram");
		describe_job(&jobs[i], &users[i], KW_IO_UNMAP, 0, blocks, NULL);
		start_job(&jobs[i], &users[i]);
	}
	close_user(&users[0]);
	assert_int_equal(jobs[0].status, KW_STATUS_CANCELLED);
	poll_until(&jobs[1].is_over);
	assert_int_equal(jobs[1].status, NVME_SC_SUCCESS);
	delete_disk(&users[1]);
}

/* cmocka's assertions are for its own thread, so a rival only counts. */
struct rival {
	struct kw_bdev_handle *handle;
	uint8_t parity;
	unsigned int faults;
	unsigned int foreign_blocks;
};

static atomic_uint satisfied_rivals;

static void inspect(struct rival *rival, const uint8_t *blocks)
{
	for (size_t i = 0; i < SHARED_BLOCKS; i++) {
		const uint8_t *block = blocks + i * BLOCK_SIZE;

		rival->faults += memcmp(block, block + 1, BLOCK_SIZE - 1) != 0;
		rival->foreign_blocks += block[0] != 0 && block[0] % 2 != rival->parity;
	}
}

static void play_round(struct rival *rival, const struct user *user, unsigned int round)
{
	static const enum kw_io_type types[] = {KW_IO_WRITE, KW_IO_READ, KW_IO_WRITE_ZEROES,
						KW_IO_READ, KW_IO_WRITE};
	uint8_t data[SHARED_BLOCKS * BLOCK_SIZE];
	struct job job;

	memset(data, (uint8_t)(2 * round + rival->parity), sizeof(data));
	describe_job(&job, user, types[round % KW_COUNT_OF(types)], FIRST_SHARED, SHARED_BLOCKS,
		     data);
	rival->faults += kw_bdev_submit(user->channel, &job.io) != NVME_SC_SUCCESS;
	inspect(rival, data);

	const uint8_t *loan = kw_bdev_borrow(user->channel, FIRST_SHARED, SHARED_BLOCKS);

	if (!loan)
		return;
	memcpy(data, loan, sizeof(data));
	inspect(rival, data);
	rival->faults += memcmp(data, loan, sizeof(data)) != 0;
	kw_bdev_end_loan(user->channel, FIRST_SHARED, SHARED_BLOCKS, true);
}

/* Goes on until each has seen the other's writes, however the threads are scheduled. */
static void *compete(void *arg)
{
	struct rival *rival = arg;
	struct user user = {.closed.run = note_closed};
	struct kw_error err;
	bool is_satisfied = false;

	if (kw_reactor_embed(&err) < 0)
		abort();
	user.channel = kw_bdev_channel_open(rival->handle, &err);
	for (unsigned int round = 0; satisfied_rivals < 2; round++) {
		play_round(rival, &user, round);
		if (!is_satisfied && round >= ROUNDS && rival->foreign_blocks > 0) {
			is_satisfied = true;
			satisfied_rivals++;
		}
	}
	kw_bdev_channel_close(user.channel, &user.closed);
	while (!user.has_closed)
		kw_reactor_poll();
	kw_reactor_leave();
	return NULL;
}

static void two_reactors_never_see_a_torn_block_or_a_changing_loan(void **state)
{
	struct rival rivals[2];
	pthread_t threads[2];

	create_disk(BLOCK_SIZE, 4 * STRIPE_BLOCKS);

	struct user user = open_user("Ram");

	for (size_t i = 0; i < 2; i++) {
		rivals[i] = (struct rival){.handle = user.handle, .parity = i};
		assert_int_equal(pthread_create(&threads[i], NULL, compete, &rivals[i]), 0);
	}
	for (size_t i = 0; i < 2; i++)
		pthread_join(threads[i], NULL);
	delete_disk(&user);
	assert_int_equal(rivals[0].faults + rivals[1].faults, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		embedded_test(random_io_leaves_the_right_bytes),
		cmocka_unit_test(an_uncached_copy_takes_any_alignment_and_length),
		embedded_test(closing_a_channel_cancels_only_its_own_zeroing),
		embedded_test(two_reactors_never_see_a_torn_block_or_a_changing_loan),
	};

	return cmocka_run_group_tests(tests, enter_runtime, NULL);
}

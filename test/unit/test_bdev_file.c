/* The aio and uring back ends on real files, with an fdatasync() that can fail or hang. */
#include "bdev/file/file.h"
#include "bdev_user.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FILE_SIZE ((size_t)2 * 1024 * 1024)
#define SECTOR 512
#define WRITE_FAULT (KW_STATUS_MEDIA(NVME_SC_WRITE_FAULT) | NVME_SC_DNR)
/* tmpfs has no direct I/O; the other folder usually has. */
#define CACHED "/dev/shm"
#define ON_DISK "/var/tmp"

static atomic_uint syncs;
static atomic_uint syncs_to_fail;
static atomic_uint syncs_to_hang;
static sem_t hanging;
static sem_t released;

/* The library's calls come here. */
int fdatasync(int fildes)
{
	bool fails = atomic_exchange(&syncs_to_fail, 0) > 0;

	syncs++;
	if (syncs_to_hang > 0) {
		syncs_to_hang--;
		sem_post(&hanging);
		sem_wait(&released);
	}
	errno = EIO;
	return fails ? -1 : (int)syscall(SYS_fdatasync, fildes);
}

static bool ring_is_refused;
static bool ring_was_refused;

/* As do these. A kernel that is short of memory leaves the entries in the ring. */
int io_uring_submit(struct io_uring *ring)
{
	int (*real)(struct io_uring *) = dlsym(RTLD_NEXT, "io_uring_submit");

	ring_was_refused = ring_is_refused;
	return ring_is_refused ? -EAGAIN : real(ring);
}

struct disk {
	const char *engine;
	char path[64];
	int fd;
};

static void call_engine(const struct disk *disk, const char *verb, json_t *params)
{
	char method[32];

	snprintf(method, sizeof(method), "bdev_%s_%s", disk->engine, verb);
	call(method, params);
}

static void skip_without(const char *engine)
{
	if (strcmp(engine, "uring") != 0)
		return;

	long ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});

	if (ring < 0)
		skip();
	close((int)ring);
}

/* The bdev is named after its file, which is unlinked at once. */
static struct disk create_disk(const char *engine, const char *folder, bool fallocate)
{
	struct disk disk = {.engine = engine};

	skip_without(engine);
	snprintf(disk.path, sizeof(disk.path), "%s/keelway-XXXXXX", folder);
	disk.fd = mkstemp(disk.path);
	assert_int_equal(ftruncate(disk.fd, FILE_SIZE), 0);
	call_engine(&disk, "create",
		    json_pack("{s:s, s:s, s:i, s:b}", "name", disk.path, "filename", disk.path,
			      "block_size", SECTOR, "fallocate", fallocate));
	unlink(disk.path);
	return disk;
}

static void delete_bdev(const struct disk *disk)
{
	call_engine(disk, "delete", json_pack("{s:s}", "name", disk->path));
}

static void delete_disk(const struct disk *disk, struct user *user)
{
	close_user(user);
	delete_bdev(disk);
	close(disk->fd);
}

static void assert_file_holds(const struct disk *disk, const void *expected, size_t length)
{
	uint8_t *actual = malloc(length);

	assert_int_equal(pread(disk->fd, actual, length, 0), length);
	assert_true(memcmp(actual, expected, length) == 0);
	free(actual);
}

static kw_status flush(const struct user *user)
{
	return run_io(user, KW_IO_FLUSH, 0, 0, 0, NULL);
}

static void random_io_leaves_the_right_bytes_in_the_file(void **engine)
{
	for (unsigned int variant = 0; variant < 4; variant++) {
		struct disk disk =
			create_disk(*engine, variant & 1 ? CACHED : ON_DISK, variant & 2);
		struct user user = open_user(disk.path);
		uint8_t *expected = exercise(&user, 30);

		assert_int_equal(flush(&user), NVME_SC_SUCCESS);
		assert_file_holds(&disk, expected, FILE_SIZE);
		assert_int_equal(lseek(disk.fd, 0, SEEK_END), FILE_SIZE);
		free(expected);
		delete_disk(&disk, &user);
	}
}

#define MANY 3000

static void start_many(struct job *jobs, const struct user *user, uint8_t *data)
{
	for (size_t i = 0; i < MANY; i++) {
		describe_job(&jobs[i], user, KW_IO_WRITE, i, 1, data + i * SECTOR);
		start_job(&jobs[i], user);
	}
}

static void more_io_than_the_ring_holds_waits_or_is_cancelled_by_closing(void **engine)
{
	static _Alignas(KW_PAGE_SIZE) uint8_t data[MANY * SECTOR];
	static uint8_t expected[sizeof(data)];
	static struct job jobs[MANY];
	struct disk disk = create_disk(*engine, ON_DISK, true);
	struct user user = open_user(disk.path);
	uint64_t generator = random_seed();
	unsigned int cancelled = 0;

	random_fill(&generator, data, sizeof(data));
	memcpy(expected, data, sizeof(data));
	start_many(jobs, &user, data);
	for (size_t i = 0; i < MANY; i++) {
		poll_until(&jobs[i].is_over);
		assert_int_equal(jobs[i].status, NVME_SC_SUCCESS);
	}
	assert_file_holds(&disk, expected, sizeof(expected));

	random_fill(&generator, data, sizeof(data));
	start_many(jobs, &user, data);
	close_user(&user);
	for (size_t i = 0; i < MANY; i++) {
		assert_true(jobs[i].is_over);
		if (jobs[i].status == NVME_SC_SUCCESS)
			memcpy(expected + i * SECTOR, data + i * SECTOR, SECTOR);
		else
			assert_int_equal(jobs[i].status, KW_STATUS_CANCELLED);
		cancelled += jobs[i].status == KW_STATUS_CANCELLED;
	}
	assert_true(cancelled > 0);
	assert_file_holds(&disk, expected, sizeof(expected));
	delete_bdev(&disk);
	close(disk.fd);
}

static void flush_and_fua_sync_a_cached_file(void **engine)
{
	const enum kw_io_type types[] = {KW_IO_READ, KW_IO_WRITE, KW_IO_UNMAP, KW_IO_WRITE_ZEROES};
	struct disk disk = create_disk(*engine, CACHED, true);
	struct user user = open_user(disk.path);
	uint8_t data[SECTOR] = {0};

	syncs = 0;
	for (size_t i = 0; i < KW_COUNT_OF(types); i++) {
		assert_int_equal(run_io(&user, types[i], 0, 0, 1, data), NVME_SC_SUCCESS);
		assert_int_equal(syncs, i);
		assert_int_equal(run_io(&user, types[i], KW_IO_FUA, 0, 1, data), NVME_SC_SUCCESS);
		assert_int_equal(syncs, i + 1);
	}
	assert_int_equal(flush(&user), NVME_SC_SUCCESS);
	assert_int_equal(syncs, KW_COUNT_OF(types) + 1);
	delete_disk(&disk, &user);
}

static void poll_for_a_while(void)
{
	uint64_t deadline = kw_ticks() + kw_ticks_from_ms(50);

	while (kw_ticks() < deadline)
		kw_reactor_wait(deadline);
}

static void start_hanging_flush(struct job *job, const struct user *user)
{
	syncs_to_hang = 1;
	describe_job(job, user, KW_IO_FLUSH, 0, 0, NULL);
	start_job(job, user);
	sem_wait(&hanging);
}

static void after_a_failed_write_back_no_sync_succeeds(void **engine)
{
	struct disk disk = create_disk(*engine, CACHED, true);
	struct user user = open_user(disk.path);
	struct job jobs[2];

	/* The first flush has been given the error, but has yet to return. */
	syncs_to_fail = 1;
	start_hanging_flush(&jobs[0], &user);
	describe_job(&jobs[1], &user, KW_IO_FLUSH, 0, 0, NULL);
	start_job(&jobs[1], &user);
	poll_for_a_while();
	sem_post(&released);
	for (size_t i = 0; i < KW_COUNT_OF(jobs); i++) {
		poll_until(&jobs[i].is_over);
		assert_int_equal(jobs[i].status, WRITE_FAULT);
	}
	assert_int_equal(flush(&user), WRITE_FAULT);
	assert_int_equal(run_io(&user, KW_IO_WRITE, KW_IO_FUA, 0, 1, kw_bdev_zeros()), WRITE_FAULT);
	assert_int_equal(run_io(&user, KW_IO_WRITE, 0, 0, 1, kw_bdev_zeros()), NVME_SC_SUCCESS);
	delete_disk(&disk, &user);
}

static void a_flush_does_not_count_on_a_sync_that_began_before_it(void **engine)
{
	struct disk disk = create_disk(*engine, ON_DISK, true);
	struct user user = open_user(disk.path);
	struct job jobs[2];

	syncs = 0;
	start_hanging_flush(&jobs[0], &user);
	describe_job(&jobs[1], &user, KW_IO_FLUSH, 0, 0, NULL);
	start_job(&jobs[1], &user);
	poll_for_a_while();
	sem_post(&released);
	for (size_t i = 0; i < KW_COUNT_OF(jobs); i++) {
		poll_until(&jobs[i].is_over);
		assert_int_equal(jobs[i].status, NVME_SC_SUCCESS);
	}
	assert_int_equal(syncs, KW_COUNT_OF(jobs));
	delete_disk(&disk, &user);
}

static void a_read_past_a_truncation_fails_and_spoils_no_flush(void **engine)
{
	static _Alignas(KW_PAGE_SIZE) uint8_t data[16 * SECTOR];
	const kw_status read_error = KW_STATUS_MEDIA(NVME_SC_READ_ERROR) | NVME_SC_DNR;

	for (unsigned int cached = 0; cached < 2; cached++) {
		struct disk disk = create_disk(*engine, cached ? CACHED : ON_DISK, true);
		struct user user = open_user(disk.path);

		assert_int_equal(ftruncate(disk.fd, sizeof(data) / 2), 0);
		assert_int_equal(run_io(&user, KW_IO_READ, 0, 0, 16, data), read_error);
		assert_int_equal(run_io(&user, KW_IO_READ, KW_IO_FUA, 16, 16, data), read_error);
		assert_int_equal(run_io(&user, KW_IO_READ, 0, 0, 8, data), NVME_SC_SUCCESS);
		assert_int_equal(flush(&user), NVME_SC_SUCCESS);
		delete_disk(&disk, &user);
	}
}

static void a_write_without_room_fails_and_spoils_no_flush(void **engine)
{
	struct disk disk = create_disk(*engine, CACHED, true);
	struct user user = open_user(disk.path);
	struct rlimit usual;

	signal(SIGXFSZ, SIG_IGN);
	getrlimit(RLIMIT_FSIZE, &usual);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){FILE_SIZE - SECTOR, usual.rlim_max});

	/* The first block fits, so the kernel reports a short write, not an error. */
	uint64_t offset = FILE_SIZE / SECTOR - 2;
	kw_status plain = run_io(&user, KW_IO_WRITE, 0, offset, 2, kw_bdev_zeros());
	kw_status forced = run_io(&user, KW_IO_WRITE, KW_IO_FUA, offset, 2, kw_bdev_zeros());

	setrlimit(RLIMIT_FSIZE, &usual);
	assert_int_equal(plain, NVME_SC_CAP_EXCEEDED | NVME_SC_DNR);
	assert_int_equal(forced, plain);
	assert_int_equal(flush(&user), NVME_SC_SUCCESS);
	delete_disk(&disk, &user);
}

static unsigned int busy_workers(const struct user *user)
{
	struct kw_file *file = kw_file_of(user->channel->bdev);

	pthread_mutex_lock(&file->turn_lock);

	unsigned int count = file->busy_workers;

	pthread_mutex_unlock(&file->turn_lock);
	return count;
}

#define TURNS 8
/* Enough to occupy every worker there can be, if each channel had its own turns. */
#define HUNG_CHANNELS 33

static void a_hung_file_holds_up_no_other_and_is_fenced_when_deleted(void **state)
{
	static struct job flushes[HUNG_CHANNELS][TURNS];
	struct disk hung = create_disk("aio", CACHED, true);
	struct disk healthy = create_disk("aio", CACHED, true);
	struct user users[HUNG_CHANNELS];
	struct user writer = open_user(hung.path);
	struct user other = open_user(healthy.path);
	uint8_t data[SECTOR] = {1};
	struct job late_write;

	syncs_to_hang = 1;
	for (size_t i = 0; i < HUNG_CHANNELS; i++) {
		users[i] = open_user(hung.path);
		for (size_t j = 0; j < TURNS; j++) {
			describe_job(&flushes[i][j], &users[i], KW_IO_FLUSH, 0, 0, NULL);
			start_job(&flushes[i][j], &users[i]);
		}
	}
	sem_wait(&hanging);
	while (busy_workers(&writer) < TURNS)
		poll_for_a_while();
	describe_job(&late_write, &writer, KW_IO_WRITE, 0, 1, data);
	start_job(&late_write, &writer);
	assert_int_equal(run_io(&other, KW_IO_WRITE, KW_IO_FUA, 0, 1, data), NVME_SC_SUCCESS);
	delete_disk(&healthy, &other);

	/* This gives up waiting, after which the file may have a new user. */
	delete_bdev(&hung);
	assert_int_equal(flush(&writer), KW_STATUS_CANCELLED);
	sem_post(&released);
	poll_until(&late_write.is_over);
	assert_int_equal(late_write.status, KW_STATUS_CANCELLED);
	close_user(&writer);
	for (size_t i = 0; i < HUNG_CHANNELS; i++)
		close_user(&users[i]);
	assert_file_holds(&hung, kw_bdev_zeros(), SECTOR);
	close(hung.fd);
}

static void a_write_whose_lease_ends_while_it_waits_never_lands(void **engine)
{
	static _Alignas(KW_PAGE_SIZE) uint8_t data[KW_PAGE_SIZE];
	static uint8_t expected[3 * KW_PAGE_SIZE];
	const uint64_t blocks = KW_PAGE_SIZE / SECTOR;
	const kw_lease ended = 0;
	const kw_lease current = kw_ticks() + kw_ticks_from_ms(PATIENCE_MS);
	const kw_lease *leases[] = {&current, &ended, NULL};
	struct job jobs[KW_COUNT_OF(leases)];

	memset(data, 1, sizeof(data));
	memset(expected, 1, sizeof(expected));
	memset(expected + KW_PAGE_SIZE, 0, KW_PAGE_SIZE);
	for (unsigned int variant = 0; variant < 4; variant++) {
		struct disk disk =
			create_disk(*engine, variant & 1 ? CACHED : ON_DISK, variant & 2);
		struct user user = open_user(disk.path);

		/* Allocated blocks let the ring do the writes itself. */
		assert_int_equal(pwrite(disk.fd, kw_bdev_zeros(), sizeof(expected), 0),
				 sizeof(expected));
		assert_int_equal(fsync(disk.fd), 0);
		for (size_t i = 0; i < KW_COUNT_OF(jobs); i++) {
			describe_job(&jobs[i], &user, KW_IO_WRITE, i * blocks, blocks, data);
			jobs[i].io.lease = leases[i];
			start_job(&jobs[i], &user);
		}
		for (size_t i = 0; i < KW_COUNT_OF(jobs); i++) {
			poll_until(&jobs[i].is_over);
			assert_int_equal(jobs[i].status,
					 leases[i] == &ended ? KW_STATUS_CANCELLED : 0);
		}
		describe_job(&jobs[0], &user, KW_IO_WRITE_ZEROES, 0, blocks, NULL);
		jobs[0].io.lease = &ended;
		assert_int_equal(run_job(&jobs[0], &user), KW_STATUS_CANCELLED);
		assert_file_holds(&disk, expected, sizeof(expected));
		delete_disk(&disk, &user);
	}
}

static void a_write_whose_lease_ends_while_the_kernel_refuses_it_never_lands(void **engine)
{
	static _Alignas(KW_PAGE_SIZE) uint8_t data[SECTOR] = {1};
	struct disk disk = create_disk(*engine, CACHED, true);
	struct user user = open_user(disk.path);
	kw_lease lease = kw_ticks() + kw_ticks_from_ms(PATIENCE_MS);
	struct job job;

	ring_is_refused = true;
	describe_job(&job, &user, KW_IO_WRITE, 0, 1, data);
	job.io.lease = &lease;
	start_job(&job, &user);
	poll_until(&ring_was_refused);
	lease = 0;
	ring_is_refused = false;
	poll_until(&job.is_over);
	assert_int_equal(job.status, KW_STATUS_CANCELLED);
	assert_file_holds(&disk, kw_bdev_zeros(), SECTOR);
	delete_disk(&disk, &user);
}

#define engine_test(test, engine) \
	{#test " (" engine ")", test, embed_reactor, leave_reactor, engine}
#define both_engines(test) engine_test(test, "aio"), engine_test(test, "uring")

int main(void)
{
	const struct CMUnitTest tests[] = {
		both_engines(random_io_leaves_the_right_bytes_in_the_file),
		both_engines(more_io_than_the_ring_holds_waits_or_is_cancelled_by_closing),
		both_engines(flush_and_fua_sync_a_cached_file),
		both_engines(after_a_failed_write_back_no_sync_succeeds),
		both_engines(a_flush_does_not_count_on_a_sync_that_began_before_it),
		both_engines(a_read_past_a_truncation_fails_and_spoils_no_flush),
		both_engines(a_write_without_room_fails_and_spoils_no_flush),
		both_engines(a_write_whose_lease_ends_while_it_waits_never_lands),
		engine_test(a_write_whose_lease_ends_while_the_kernel_refuses_it_never_lands,
			    "uring"),
		embedded_test(a_hung_file_holds_up_no_other_and_is_fenced_when_deleted),
	};

	sem_init(&hanging, 0, 0);
	sem_init(&released, 0, 0);
	return cmocka_run_group_tests(tests, enter_runtime, NULL);
}

/* Writes a state file and its journal, so that a crash at any point leaves a pair that fits. */
#include "config/store.h"
#include "config/record.h"
#include "handover/handover.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define ALLOCATION_BYTES (64 * KW_KIB)
#define LOCK_NAME "the lock of the state file %s"

static int fail_on(const char *path, const char *action, struct kw_error *err)
{
	return kw_fail(err, -errno, "cannot %s %s: %s", action, path, kw_strerror(errno));
}

/* Opening */

static int resolve_new(struct kw_store *store, const char *path, struct kw_error *err)
{
	const char *slash = strrchr(path, '/');
	const char *name = slash ? slash + 1 : path;
	char given[PATH_MAX];
	struct stat link;

	if (lstat(path, &link) == 0)
		return kw_fail(err, -ENOENT,
			       "%s is a symbolic link to nothing; mount its volume, or give the "
			       "path at which to start a new file",
			       path);
	snprintf(given, sizeof(given), "%.*s.", (int)(name - path), path);
	if (*name == '\0' || !realpath(given, store->path))
		return fail_on(path, "find the directory of", err);

	size_t length = strlen(store->path);
	size_t room = sizeof(store->path) - length;

	if ((size_t)snprintf(store->path + length, room, "%s%s", length > 1 ? "/" : "", name) >=
	    room)
		return kw_fail(err, -ENAMETOOLONG, "the path is too long");
	return 0;
}

/* The file is replaced by renaming, which must not replace a link to it, or a device. */
static int resolve(struct kw_store *store, const char *path, struct kw_error *err)
{
	struct stat status;

	if (!realpath(path, store->path))
		return errno == ENOENT ? resolve_new(store, path, err) : fail_on(path, "find", err);
	if (stat(store->path, &status) != 0 || !S_ISREG(status.st_mode))
		return kw_fail(err, -EINVAL, "%s is not a regular file", path);
	return 0;
}

/* On a file of its own, because the other two are replaced. */
static int lock(const struct kw_store *store, struct kw_error *err)
{
	char path[KW_STORE_PATH_SIZE];
	int fd = kw_handover_claim(LOCK_NAME, store->path);

	snprintf(path, sizeof(path), "%s.lock", store->path);
	if (fd < 0)
		fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0)
		return fail_on(path, "open", err);
	if (flock(fd, LOCK_EX | LOCK_NB) != 0) {
		if (errno == EWOULDBLOCK)
			kw_error_set(
				err, -EBUSY,
				"%s is in use by another target; stop that, or give another file",
				store->path);
		else
			fail_on(path, "lock", err);
		close(fd);
		return -1;
	}
	return kw_handover_keep(fd, LOCK_NAME, store->path) == 0 ? 0 : kw_config_no_memory(err);
}

/* Again for each replacement: another may have been made or mounted in its place. */
static int open_directory(struct kw_store *store, struct kw_error *err)
{
	char directory[PATH_MAX];

	memcpy(directory, store->path, sizeof(directory));
	strrchr(directory, '/')[1] = '\0';
	if (store->directory_fd >= 0)
		close(store->directory_fd);
	store->directory_fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	return store->directory_fd < 0 ? fail_on(directory, "open", err) : 0;
}

int kw_store_open(struct kw_store *store, const char *path, struct kw_error *err)
{
	*store = (struct kw_store){.directory_fd = -1, .journal_fd = -1};
	if (resolve(store, path, err) != 0)
		return -1;
	snprintf(store->journal_path, KW_STORE_PATH_SIZE, "%s.journal", store->path);
	snprintf(store->new_path, KW_STORE_PATH_SIZE, "%s.next", store->path);
	snprintf(store->new_journal_path, KW_STORE_PATH_SIZE, "%s.journal.next", store->path);
	return open_directory(store, err) == 0 ? lock(store, err) : -1;
}

bool kw_store_exists(const struct kw_store *store)
{
	return access(store->path, F_OK) == 0 || errno != ENOENT;
}

/* Writing. The small steps fail with errno set. */

static bool write_durably(int fd, const char *text, size_t offset)
{
	for (size_t left = strlen(text); left > 0;) {
		ssize_t count = pwrite(fd, text, left, (off_t)offset);

		if (count < 0 && errno != EINTR)
			return false;
		count = KW_MAX(count, 0);
		text += count;
		offset += count;
		left -= count;
	}
	return fdatasync(fd) == 0;
}

static bool allocate(int fd, size_t from, size_t to)
{
	errno = to > from ? posix_fallocate(fd, (off_t)from, (off_t)(to - from)) : 0;
	return errno == 0;
}

/* Returns the descriptor. Whatever had the name is removed, and a link is never followed. */
static int create(const char *path, const char *text, size_t size, struct kw_error *err)
{
	unlink(path);

	int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (fd >= 0 && fchmod(fd, 0600) == 0 && allocate(fd, 0, size) && write_durably(fd, text, 0))
		return fd;
	fail_on(path, "write", err);
	if (fd >= 0)
		close(fd);
	return -1;
}

/* Each checksum goes on from the one before, so that a lost or misplaced line shows. */
static char *format_line(const json_t *entry, uint32_t *checksum)
{
	char *text = entry ? kw_json_dump(entry, JSON_COMPACT) : NULL;
	char *line = NULL;

	if (!text)
		return NULL;
	*checksum = ~kw_crc32c_update(~*checksum, text, strlen(text));
	if (asprintf(&line, "%08" PRIx32 " %s\n", *checksum, text) < 0)
		line = NULL;
	free(text);
	return line;
}

static void close_journal(struct kw_store *store)
{
	if (store->journal_fd >= 0)
		close(store->journal_fd);
	store->journal_fd = -1;
}

/* Each rename is on disk before the next is made. */
static int finish_replacing(struct kw_store *store, struct kw_error *err)
{
	if (!store->is_half_replaced)
		return 0;
	if (fsync(store->directory_fd) != 0 ||
	    rename(store->new_journal_path, store->journal_path) != 0)
		return fail_on(store->journal_path, "replace", err);
	store->is_half_replaced = false;
	return fsync(store->directory_fd) == 0 ? 0 : fail_on(store->journal_path, "replace", err);
}

/* Returns the new journal's descriptor. After a failure, the old pair stands. */
static int put_file_in_place(struct kw_store *store, const char *text, const char *header,
			     size_t journal_size, struct kw_error *err)
{
	int file_fd = create(store->new_path, text, 0, err);
	int fd = file_fd < 0 ? -1 : create(store->new_journal_path, header, journal_size, err);
	struct stat written;

	if (fd >= 0) {
		if (fstat(file_fd, &written) == 0 && fsync(store->directory_fd) == 0 &&
		    rename(store->new_path, store->path) == 0) {
			store->written = written;
			close(file_fd);
			return fd;
		}
		fail_on(store->path, "replace", err);
		close(fd);
	}
	if (file_fd >= 0)
		close(file_fd);
	unlink(store->new_path);
	unlink(store->new_journal_path);
	return -1;
}

int kw_store_replace(struct kw_store *store, const char *text, size_t room, struct kw_error *err)
{
	if (open_directory(store, err) != 0 || finish_replacing(store, err) != 0)
		return -1;

	size_t length = strlen(text);

	if (length > (size_t)KW_STORE_MAX_MIB * KW_MIB)
		return kw_fail(err, -EFBIG, "%s would be larger than %u MiB", store->path,
			       KW_STORE_MAX_MIB);

	json_t *base =
		json_pack("{si sI sI}", KW_STATE_VERSION_KEY, KW_STATE_VERSION, "file_bytes",
			  (json_int_t)length, "file_crc32c", (json_int_t)kw_crc32c(text, length));
	uint32_t checksum = 0;
	char *header = format_line(base, &checksum);
	size_t header_bytes = header ? strlen(header) : 0;
	int fd = header ? put_file_in_place(store, text, header, header_bytes + room, err)
			: kw_config_no_memory(err);

	json_decref(base);
	free(header);
	if (fd < 0)
		return -1;
	close_journal(store);
	store->journal_fd = fd;
	store->checksum = checksum;
	store->file_bytes = length;
	store->journal_bytes = header_bytes;
	store->allocated_bytes = header_bytes + room;
	store->is_half_replaced = true;
	if (finish_replacing(store, err) == 0)
		return 0;
	close_journal(store);
	return -1;
}

static bool is_as_written(const struct kw_store *store)
{
	const struct stat *written = &store->written;
	struct stat now;

	return stat(store->path, &now) == 0 && now.st_ino == written->st_ino &&
	       now.st_size == written->st_size && now.st_mtim.tv_sec == written->st_mtim.tv_sec &&
	       now.st_mtim.tv_nsec == written->st_mtim.tv_nsec;
}

/* Entries would be lost if the journal is gone, or its file is another, so it is closed then. */
void kw_store_check_journal(struct kw_store *store)
{
	struct stat ours;
	struct stat named;

	if (store->journal_fd >= 0 &&
	    (fstat(store->journal_fd, &ours) != 0 || stat(store->journal_path, &named) != 0 ||
	     ours.st_ino != named.st_ino || (size_t)ours.st_size < store->journal_bytes ||
	     !is_as_written(store))) {
		kw_log(KW_LOG_WARNING,
		       "%s or its journal was changed by another program, and is "
		       "written again",
		       store->path);
		close_journal(store);
	}
}

int kw_store_reserve(struct kw_store *store, size_t room, struct kw_error *err)
{
	size_t size = kw_round_up(store->journal_bytes + room, ALLOCATION_BYTES);

	if (!allocate(store->journal_fd, store->allocated_bytes, size))
		return fail_on(store->journal_path, "make room in", err);
	store->allocated_bytes = KW_MAX(store->allocated_bytes, size);
	return 0;
}

int kw_store_append(struct kw_store *store, const json_t *entry, struct kw_error *err)
{
	char *line = format_line(entry, &store->checksum);
	int status = line ? 0 : kw_config_no_memory(err);

	if (line && !write_durably(store->journal_fd, line, store->journal_bytes))
		status = fail_on(store->journal_path, "write", err);
	if (status == 0)
		store->journal_bytes += strlen(line);
	else
		close_journal(store);
	free(line);
	return status;
}

void kw_store_remove_journal(struct kw_store *store)
{
	close_journal(store);
	unlink(store->journal_path);
}

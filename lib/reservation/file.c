/* A reservation's file: locked against other users, and replaced atomically. */
#include "reservation/file.h"

#include "handover/handover.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Enough for the most registrants, with every byte of their names escaped. */
#define MAX_FILE_SIZE ((size_t)256 * KW_KIB)
/* Saving replaces the file's inode, so the lock has to be on another. */
#define LOCK_SUFFIX ".keelway-lock"
#define DRAFT_SUFFIX ".keelway-new"
#define KEPT_NAME "the lock on %s"

struct kw_reservation_file {
	int lock_fd;
	char *given;
	char *path; /* With links followed, so that all names of a file lead to one lock. */
	char *directory;
	char *lock;
	char *draft;
};

static int fail_on(const char *verb, const char *path, struct kw_error *err)
{
	int code = errno;

	return kw_fail(err, -code, "cannot %s %s: %s", verb, path, kw_strerror(code));
}

static char *join(const char *first, const char *second, const char *third)
{
	char *text;

	return asprintf(&text, "%s%s%s", first, second, third) < 0 ? NULL : text;
}

/* Opening */

static int find_names(struct kw_reservation_file *file, const char *path, struct kw_error *err)
{
	char buffer[PATH_MAX] = "";
	struct stat link;

	if (path[0] != '/' && !getcwd(buffer, sizeof(buffer)))
		return fail_on("find", "the working directory", err);
	file->given = join(buffer, path[0] == '/' ? "" : "/", path);
	if (!file->given)
		return kw_fail(err, -ENOMEM, "no memory for its name");
	file->path =
		lstat(file->given, &link) == 0 ? realpath(file->given, NULL) : strdup(file->given);
	if (!file->path)
		return fail_on("follow", file->given, err);
	snprintf(buffer, sizeof(buffer), "%s", file->path);
	file->directory = strdup(dirname(buffer));
	file->lock = join(file->path, LOCK_SUFFIX, "");
	file->draft = join(file->path, DRAFT_SUFFIX, "");
	if (!file->directory || !file->lock || !file->draft)
		return kw_fail(err, -ENOMEM, "no memory for its name");
	return 0;
}

/* Before anything is opened or made beside it: the name may be a disk's. */
static int check_kind(const struct kw_reservation_file *file, struct kw_error *err)
{
	struct stat status;

	if (stat(file->path, &status) < 0)
		return 0;
	if (!S_ISREG(status.st_mode))
		return kw_fail(err, -EINVAL, "it is not a regular file");
	if ((size_t)status.st_size > MAX_FILE_SIZE)
		return kw_fail(err, -EINVAL, "it is too large to be a reservation file");
	return 0;
}

static int take_lock(struct kw_reservation_file *file, struct kw_error *err)
{
	file->lock_fd = open(file->lock, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (file->lock_fd < 0)
		return fail_on("create", file->lock, err);
	if (flock(file->lock_fd, LOCK_EX | LOCK_NB) == 0)
		return 0;
	if (errno != EWOULDBLOCK)
		return fail_on("lock", file->lock, err);
	return kw_fail(err, -EBUSY,
		       "it is in use, by this process or another; give each disk its own file");
}

/* A lock belongs to the open file, so a successor holds it together with its predecessor. */
static int hold_lock(struct kw_reservation_file *file, struct kw_error *err)
{
	file->lock_fd = kw_handover_claim(KEPT_NAME, file->given);
	if (file->lock_fd < 0 && take_lock(file, err) < 0)
		return -1;
	if (kw_handover_keep(file->lock_fd, KEPT_NAME, file->given) < 0)
		return kw_fail(err, -ENOMEM, "no memory for its name");
	return 0;
}

/*
 * A process may have died between its rename and its sync. The host then repeats a command that
 * changes nothing, and is answered without a save. A failure is no reason to withhold the disk.
 */
static void finish_interrupted_save(const struct kw_reservation_file *file)
{
	int directory = open(file->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	if (directory < 0 || fsync(directory) < 0)
		kw_log(KW_LOG_WARNING, "Cannot synchronize %s: %s", file->directory,
		       kw_strerror(errno));
	if (directory >= 0)
		close(directory);
}

static int load(const struct kw_reservation_file *file, struct kw_saved_reservation *saved,
		struct kw_error *err)
{
	FILE *stream = fopen(file->path, "re");

	if (!stream)
		return errno == ENOENT ? kw_reservation_decode(saved, "", 0, err)
				       : fail_on("open", file->path, err);
	char *text = malloc(MAX_FILE_SIZE);
	size_t length = text ? fread(text, 1, MAX_FILE_SIZE, stream) : 0;
	int result = !text || ferror(stream) ? fail_on("read", file->path, err)
					     : kw_reservation_decode(saved, text, length, err);

	free(text);
	fclose(stream);
	if (result == 0)
		finish_interrupted_save(file);
	return result;
}

struct kw_reservation_file *
kw_reservation_file_open(const char *path, struct kw_saved_reservation *saved, struct kw_error *err)
{
	struct kw_reservation_file *file = calloc(1, sizeof(*file));

	if (!file) {
		kw_error_set(err, -ENOMEM, "no memory to open it");
		return NULL;
	}
	file->lock_fd = -1;
	if (find_names(file, path, err) < 0 || check_kind(file, err) < 0 ||
	    hold_lock(file, err) < 0 || load(file, saved, err) < 0) {
		kw_reservation_file_close(file);
		return NULL;
	}
	return file;
}

void kw_reservation_file_close(struct kw_reservation_file *file)
{
	if (!file)
		return;
	if (file->lock_fd >= 0)
		kw_handover_close(file->lock_fd);
	free(file->given);
	free(file->path);
	free(file->directory);
	free(file->lock);
	free(file->draft);
	free(file);
}

const char *kw_reservation_file_path(const struct kw_reservation_file *file)
{
	return file->given;
}

/* Saving */

static int write_draft(const struct kw_reservation_file *file, const char *text,
		       struct kw_error *err)
{
	/* A crash may have left one. */
	unlink(file->draft);
	int fd = open(file->draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (fd < 0)
		return fail_on("create", file->draft, err);
	int result = 0;

	if (dprintf(fd, "%s\n", text) < 0 || fsync(fd) < 0)
		result = fail_on("write", file->draft, err);
	if (close(fd) < 0 && result == 0)
		result = fail_on("write", file->draft, err);
	return result;
}

static int replace(const struct kw_reservation_file *file, const struct kw_saved_reservation *saved,
		   struct kw_error *err)
{
	char *text = kw_reservation_encode(saved);

	if (!text)
		return kw_fail(err, -ENOMEM, "no memory to write %s", file->path);
	int result = write_draft(file, text, err);

	free(text);
	if (result == 0 && rename(file->draft, file->path) < 0)
		result = fail_on("replace", file->path, err);
	if (result < 0)
		unlink(file->draft);
	return result;
}

int kw_reservation_file_save(const struct kw_reservation_file *file,
			     const struct kw_saved_reservation *saved,
			     const struct kw_saved_reservation *old, struct kw_error *err)
{
	int directory = open(file->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	struct kw_error second;

	if (directory < 0)
		return fail_on("open", file->directory, err);
	int result = replace(file, saved, err);

	if (result == 0 && fsync(directory) < 0) {
		result = fail_on("synchronize", file->directory, err);
		/* The new contents have the name already, and a restart would find them. */
		if (replace(file, old, &second) < 0 || fsync(directory) < 0)
			kw_error_prefix(err, "%s may hold the refused change", file->path);
	}
	close(directory);
	return result;
}

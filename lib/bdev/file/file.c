/* Opens a file or a block device as a bdev, and finds out what it can do. */
#include "bdev/file/file.h"

#include "handover/handover.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>
#include <uuid/uuid.h>

/* The most that one call is given, so that closing a channel never waits long for one. */
#define MAX_TRANSFER_SIZE (32 * KW_MIB)
#define MAX_RANGE_SIZE (256 * KW_MIB)
#define MACHINE_ID_SIZE 256
#define KEPT_NAME "the file of bdev '%s'"

/* Opening */

static const char *remedy_for_open(int code)
{
	switch (code) {
	case EBUSY:
		return "it is mounted, or held by another bdev, a program or a volume manager; "
		       "release it first";
	case ENOENT:
		return "check the path, or create the file first, for example with truncate -s";
	case EROFS:
		return "it cannot be written; set readonly";
	case EACCES:
	case EPERM:
		return "give this user access to it, or set readonly if it may only be read";
	default:
		return "check the path and the device";
	}
}

static int refuse_open(const struct kw_file *file, int code, struct kw_error *err)
{
	return kw_fail(err, -code, "filename '%s' cannot be opened: %s", file->filename,
		       remedy_for_open(code));
}

static int open_file(struct kw_file *file, struct stat *status, struct kw_error *err)
{
	bool read_only = file->bdev.info.read_only;
	int device_is_read_only = 0;

	/* Looking first, because merely opening a tape or a FIFO has effects. */
	if (stat(file->filename, status) < 0)
		return refuse_open(file, errno, err);
	if (!S_ISREG(status->st_mode) && !S_ISBLK(status->st_mode))
		return kw_fail(
			err, -EINVAL,
			"filename '%s' is neither a regular file nor a block device; name one",
			file->filename);
	file->is_device = S_ISBLK(status->st_mode);
	file->fd = open(file->filename, (read_only ? O_RDONLY : O_RDWR) |
						(file->is_device ? O_EXCL : 0) | O_CLOEXEC);
	if (file->fd < 0)
		return refuse_open(file, errno, err);
	if (!file->is_device)
		return 0;
	if (ioctl(file->fd, BLKSSZGET, &file->sector_size) < 0 ||
	    ioctl(file->fd, BLKPBSZGET, &file->bdev.info.physical_block_size) < 0 ||
	    ioctl(file->fd, BLKROGET, &device_is_read_only) < 0)
		return refuse_open(file, errno, err);
	return device_is_read_only && !read_only ? refuse_open(file, EROFS, err) : 0;
}

static int measure(int fd, const char *filename, uint64_t *size, struct kw_error *err)
{
	off_t end = lseek(fd, 0, SEEK_END);

	if (end < 0)
		return kw_fail(err, -errno, "the size of '%s' cannot be read; check the device",
			       filename);
	*size = end;
	return 0;
}

static int set_geometry(struct kw_file *file, struct kw_error *err)
{
	struct kw_bdev_info *info = &file->bdev.info;
	uint64_t size;

	if (info->block_size == 0)
		info->block_size = file->sector_size;
	if (info->block_size == 0)
		return kw_fail(err, -EINVAL,
			       "block_size cannot be detected for the regular file '%s'; give one, "
			       "such as 512 or 4096",
			       file->filename);
	if (measure(file->fd, file->filename, &size, err) < 0)
		return -1;
	/* A saved call has a UUID, and must bring back a file that has grown by any amount. */
	if (size < info->block_size || (size % info->block_size != 0 && uuid_is_null(info->uuid)))
		return kw_fail(err, -EINVAL,
			       "filename '%s' has %" PRIu64
			       " bytes, not one or more whole blocks of "
			       "%u; resize it, or give another block_size",
			       file->filename, size, info->block_size);
	info->block_count = size / info->block_size;
	return 0;
}

/* Direct I/O */

/* What direct I/O needs offsets, lengths and addresses to be multiples of; 0 if there is none. */
static uint32_t direct_alignment(const struct kw_file *file)
{
	struct statfs system;

#ifdef STATX_DIOALIGN
	struct statx status;

	if (statx(file->fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
	    (status.stx_mask & STATX_DIOALIGN))
		return KW_MAX(status.stx_dio_mem_align, status.stx_dio_offset_align);
#endif
	if (file->is_device)
		return file->sector_size;
	/* tmpfs takes the flag, and copies through its cache all the same. */
	if (fstatfs(file->fd, &system) == 0 && system.f_type == TMPFS_MAGIC)
		return 0;
	return KW_PAGE_SIZE;
}

/* All of a file's I/O is direct or none is: a mixture is not coherent while both are in flight. */
static void choose_caching(struct kw_file *file)
{
	uint32_t alignment = direct_alignment(file);
	bool suits_blocks = alignment != 0 && alignment <= KW_PAGE_SIZE &&
			    file->bdev.info.block_size % alignment == 0;

	file->direct = suits_blocks && fcntl(file->fd, F_SETFL, O_DIRECT) == 0;
	if (file->direct)
		file->bdev.limits.buffer_alignment = alignment;
	else
		kw_log(KW_LOG_NOTICE,
		       "bdev '%s' goes through the page cache: %s has no direct I/O in blocks of "
		       "%u",
		       file->bdev.info.name, file->filename, file->bdev.info.block_size);
}

/* Unmap */

static uint64_t read_queue_limit(dev_t device, const char *name)
{
	/* A partition has the limits of its disk. */
	static const char *const folders[] = {"queue", "../queue"};
	char path[128];
	char line[32];

	for (size_t i = 0; i < KW_COUNT_OF(folders); i++) {
		snprintf(path, sizeof(path), "/sys/dev/block/%u:%u/%s/%s", major(device),
			 minor(device), folders[i], name);
		if (kw_read_first_line(path, line, sizeof(line)))
			return strtoull(line, NULL, 10);
	}
	return 0;
}

static bool can_punch_holes(const struct kw_file *file)
{
	const struct kw_bdev_info *info = &file->bdev.info;
	/* Well past the end, where there is nothing to lose even if the file is growing. */
	off_t nowhere = (off_t)(info->block_count * info->block_size) + ((off_t)1 << 30);

	return fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, nowhere, 1) == 0;
}

static void find_unmap(struct kw_file *file, const struct stat *status)
{
	struct kw_bdev_info *info = &file->bdev.info;

	if (info->read_only || !file->may_fallocate)
		return;
	info->can_unmap = file->is_device
				  ? read_queue_limit(status->st_rdev, "discard_max_bytes") > 0
				  : can_punch_holes(file);
	if (!info->can_unmap)
		return;

	uint64_t granularity = file->is_device
				       ? read_queue_limit(status->st_rdev, "discard_granularity")
				       : (uint64_t)status->st_blksize;

	info->unmap_zeroes = !file->is_device;
	info->unmap_granularity = granularity / info->block_size;
}

/* Identity */

/*
 * A block device keeps the last part of its name as given, because a link in /dev/disk/by-id
 * stays with its disk, and /dev/sdb does not.
 */
static bool find_lasting_path(const struct kw_file *file, char path[PATH_MAX])
{
	char copy[PATH_MAX];
	const char *slash = strrchr(file->filename, '/');

	if (!file->is_device)
		return realpath(file->filename, path) != NULL;
	snprintf(copy, sizeof(copy), "%s", file->filename);
	if (!realpath(dirname(copy), path))
		return false;

	size_t length = strlen(path);

	snprintf(path + length, PATH_MAX - length, "/%s", slash ? slash + 1 : file->filename);
	return true;
}

static void derive_uuid(uint8_t uuid[16], const char *path)
{
	char machine[MACHINE_ID_SIZE] = "";
	char identity[MACHINE_ID_SIZE + PATH_MAX];

	if (!kw_read_first_line("/etc/machine-id", machine, sizeof(machine)) &&
	    !kw_read_first_line("/var/lib/dbus/machine-id", machine, sizeof(machine)))
		gethostname(machine, sizeof(machine) - 1);
	snprintf(identity, sizeof(identity), "%s:%s", machine, path);
	kw_bdev_derive_uuid(uuid, "file", identity, strlen(identity));
}

/* Live upgrade */

json_t *kw_file_offer(const struct kw_bdev *bdev, struct kw_error *err)
{
	const struct kw_file *file = kw_file_of(bdev);

	return json_pack("{sb sb si si si sb si}", "is_device", file->is_device, "direct",
			 file->direct, "alignment", bdev->limits.buffer_alignment, "sector_size",
			 file->sector_size, "physical_block_size", bdev->info.physical_block_size,
			 "can_unmap", bdev->info.can_unmap, "unmap_granularity",
			 bdev->info.unmap_granularity);
}

/* The predecessor is using the file, whose name and size may have changed: so nothing is probed. */
static int inherit(struct kw_file *file, struct kw_error *err)
{
	struct kw_bdev_info *info = &file->bdev.info;
	int is_device;
	int direct;
	int can_unmap;

	if (json_unpack(kw_bdev_offered(info->name, info), "{sb sb si si si sb si}", "is_device",
			&is_device, "direct", &direct, "alignment",
			&file->bdev.limits.buffer_alignment, "sector_size", &file->sector_size,
			"physical_block_size", &info->physical_block_size, "can_unmap", &can_unmap,
			"unmap_granularity", &info->unmap_granularity) != 0 ||
	    info->block_size == 0 || (is_device && file->sector_size == 0))
		return kw_fail(err, -EPROTO, "the offer of bdev '%s' cannot be read", info->name);
	file->is_device = is_device;
	file->direct = direct;
	info->can_unmap = can_unmap;
	info->unmap_zeroes = can_unmap && !is_device;
	return 0;
}

/* A failed write-back that no sync has met yet stays with the descriptor. */
json_t *kw_file_pack(struct kw_bdev *bdev)
{
	return kw_file_of(bdev)->lost_writes ? json_pack("{sb}", "lost_writes", true) : json_null();
}

int kw_file_unpack(struct kw_bdev *bdev, json_t *content)
{
	kw_file_of(bdev)->lost_writes = json_is_true(json_object_get(content, "lost_writes"));
	return 0;
}

/* Handlers */

static int open_and_probe(struct kw_file *file, char lasting_path[PATH_MAX], struct kw_error *err)
{
	struct kw_bdev *bdev = &file->bdev;
	struct stat status;

	if (open_file(file, &status, err) < 0 || set_geometry(file, err) < 0)
		return -1;
	if (!find_lasting_path(file, lasting_path))
		return refuse_open(file, errno, err);
	if (uuid_is_null(bdev->info.uuid))
		derive_uuid(bdev->info.uuid, lasting_path);
	choose_caching(file);
	find_unmap(file, &status);
	return 0;
}

/* Runs without the control lock, since any of these calls may wait for a device. */
static int prepare(struct kw_file *file, char lasting_path[PATH_MAX], struct kw_error *err)
{
	struct kw_bdev *bdev = &file->bdev;

	if (kw_workers_start(err) < 0 || kw_file_probe(file->engine, err) < 0)
		return -1;
	file->fd = kw_handover_claim(KEPT_NAME, bdev->info.name);
	if ((file->fd >= 0 ? inherit(file, err) : open_and_probe(file, lasting_path, err)) < 0)
		return -1;
	if (kw_handover_keep(file->fd, KEPT_NAME, bdev->info.name) < 0)
		return kw_fail(err, -ENOMEM, "no memory for a file's name");
	file->needs_workers = !file->direct && file->engine->blocks_if_buffered;
	bdev->info.has_write_cache = !bdev->info.read_only;
	bdev->limits.max_segments = IOV_MAX;
	bdev->limits.max_transfer_blocks = MAX_TRANSFER_SIZE / bdev->info.block_size;
	bdev->limits.max_unmap_blocks = MAX_RANGE_SIZE / bdev->info.block_size;
	bdev->limits.max_zeroes_blocks = bdev->limits.max_unmap_blocks;
	bdev->limits.no_write_zeroes = !file->may_fallocate;
	return 0;
}

/* So that a mistake in the arguments is reported as such, and touches no file. */
static int check_arguments(const struct kw_file *file, struct kw_error *err)
{
	struct kw_bdev sketch = {.info = {.name = file->bdev.info.name, .block_count = 1}};

	if (!file->filename)
		return kw_fail(err, -ENOMEM, "no memory for a file's name");
	sketch.info.block_size = file->block_size_given ? file->bdev.info.block_size : KW_PAGE_SIZE;
	return kw_bdev_check(&sketch, err);
}

static struct kw_file *read_arguments(const struct kw_file_engine *engine,
				      const struct kw_args *args)
{
	struct kw_file *file = calloc(1, sizeof(*file));

	if (!file)
		return NULL;
	file->bdev.ops = &engine->ops;
	file->bdev.info.name = kw_arg_string(args, "name");
	file->bdev.info.block_size = kw_arg_uint(args, "block_size");
	file->bdev.info.read_only = kw_arg_bool(args, "readonly");
	kw_arg_uuid(args, "uuid", file->bdev.info.uuid);
	file->engine = engine;
	file->fd = -1;
	pthread_mutex_init(&file->sync_lock, NULL);
	pthread_mutex_init(&file->turn_lock, NULL);
	TAILQ_INIT(&file->awaiting_turn);
	file->filename = strdup(kw_arg_string(args, "filename"));
	file->block_size_given = file->bdev.info.block_size != 0;
	file->may_fallocate = kw_arg_bool(args, "fallocate");
	return file;
}

json_t *kw_file_create(const struct kw_file_engine *engine, const struct kw_args *args,
		       struct kw_error *err)
{
	struct kw_file *file = read_arguments(engine, args);
	char lasting_path[PATH_MAX] = "";

	if (!file)
		return kw_rpc_fail(err, -ENOMEM, "no memory for a bdev");

	int result = check_arguments(file, err);

	if (result == 0) {
		kw_control_unlock();
		result = prepare(file, lasting_path, err);
		kw_control_lock();
	}
	if (result < 0) {
		kw_file_destroy(&file->bdev);
		return NULL;
	}

	bool is_relative = file->filename[0] != '/' && lasting_path[0] != '\0';
	json_t *name = kw_bdev_rpc_create(&file->bdev, engine->create_method, args, err);
	json_t *absolute = name && is_relative ? json_string(lasting_path) : NULL;

	/* A saved configuration must mean the same file from any working directory. */
	if (absolute && kw_bdev_record_set(&file->bdev, "filename", absolute, err) < 0)
		kw_log(KW_LOG_WARNING, "%s", err->message);
	return name;
}

json_t *kw_file_rescan(const struct kw_file_engine *engine, const struct kw_args *args,
		       struct kw_error *err)
{
	struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), &engine->ops, err);
	uint64_t size;

	if (!bdev || measure(kw_file_of(bdev)->fd, kw_file_of(bdev)->filename, &size, err) < 0)
		return NULL;
	if (size < bdev->info.block_size)
		return kw_rpc_fail(err, -EINVAL,
				   "'%s' now has %" PRIu64
				   " bytes, which is less than a block; restore "
				   "its size, or delete bdev '%s'",
				   kw_file_of(bdev)->filename, size, bdev->info.name);
	return kw_bdev_resize(bdev, size / bdev->info.block_size, err) < 0 ? NULL : json_true();
}

void kw_file_destroy(struct kw_bdev *bdev)
{
	struct kw_file *file = kw_file_of(bdev);

	if (file->fd >= 0)
		kw_handover_close(file->fd);
	pthread_mutex_destroy(&file->sync_lock);
	pthread_mutex_destroy(&file->turn_lock);
	free(file->filename);
	free(file);
}

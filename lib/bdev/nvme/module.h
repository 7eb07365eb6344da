/* The nvme bdev: each namespace of an attached NVMe controller as a disk. */
#pragma once

#include "bdev/backend.h"
#include "nvme/nvme.h"

/* The longest name to which "n" and any namespace ID can be added. */
#define KW_CONTROLLER_NAME_MAX (KW_BDEV_NAME_MAX - 11)

/* One way to a subsystem, and the I/O queues that reactors have open on it. */
struct kw_path {
	struct kw_nvme_ctrlr *ctrlr; /* NULL while its address is looked up. */
	/* Held briefly, to open, close or list channels; never for I/O. */
	pthread_mutex_t lanes_lock;
	LIST_HEAD(, kw_lane) lanes;
};

/* What a user attached under one name. All but its path needs the control lock. */
struct kw_controller {
	char name[KW_CONTROLLER_NAME_MAX + 1];
	struct kw_path path;
	TAILQ_HEAD(, kw_nvme_disk) disks; /* The registered ones, by namespace ID. */
	uint32_t newest_incarnation;	  /* Namespaces up to this one have been reported on. */
	struct kw_record *record;
	unsigned int references;
	bool attached;
	bool removed;
	struct kw_task detached;
	TAILQ_ENTRY(kw_controller) link;
};

struct kw_nvme_disk {
	struct kw_bdev bdev;
	struct kw_controller *controller;
	struct kw_nvme_ns ns; /* As first seen, because reactors read it. */
	uint64_t latest_block_count;
	bool listed;
	TAILQ_ENTRY(kw_nvme_disk) link;
};

static inline struct kw_nvme_disk *kw_nvme_disk_of(const struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct kw_nvme_disk, bdev);
}

/* controller.c: with the control lock */

/* The attached ones, oldest first; NULL gives the first, and follows the last. */
struct kw_controller *kw_controller_next(const struct kw_controller *controller);
/* Includes those that are still being attached. */
bool kw_controllers_exist(void);
/* NULL, with -ENODEV, if there is none. */
struct kw_controller *kw_controller_find(const char *name, struct kw_error *err);
/* These three are for RPC handlers, and release the lock while they wait for the target. */
struct kw_controller *kw_controller_attach(const char *name, const struct kw_nvme_options *options,
					   struct kw_error *err);
void kw_controller_detach(struct kw_controller *controller);
int kw_controller_reset(struct kw_controller *controller, struct kw_error *err);
void kw_controller_release(struct kw_controller *controller);

/* disk.c: with the control lock */

extern const struct kw_bdev_ops kw_nvme_disk_ops;

/* Makes the disks match the namespaces. Fails, having done the rest, if a new one gets no disk. */
int kw_nvme_disks_update(struct kw_controller *controller, struct kw_error *err);
void kw_nvme_disks_remove(struct kw_controller *controller);
/* For disks that the block layer has unregistered itself. */
void kw_nvme_disks_forget(struct kw_controller *controller);

/* io.c: the bdev's operations on a reactor */

int kw_nvme_disk_open_channel(struct kw_bdev_channel *channel, struct kw_error *err);
kw_status kw_nvme_disk_submit(struct kw_bdev_channel *channel, struct kw_io *io);
void kw_nvme_disk_cancel(struct kw_bdev_channel *channel);
void kw_nvme_disk_close_channel(struct kw_bdev_channel *channel, struct kw_task *closed);

struct kw_path_use {
	const struct kw_nvme_disk *disk;
	unsigned int reactor_id;
	bool connected;
};

/* Control code: visits each open channel. */
void kw_path_visit_uses(struct kw_path *path, void (*visit)(const struct kw_path_use *, void *),
			void *context);

/* describe.c: replies, with the control lock */

json_t *kw_controller_describe(const struct kw_controller *controller);
json_t *kw_nvme_disk_describe(const struct kw_bdev *bdev);
/* Of one bdev, or of all if it is NULL. */
json_t *kw_nvme_describe_io_paths(const struct kw_bdev *bdev);

/* options_rpc.c: with the control lock */

/* clang-format off */
#define KW_RECONNECT_PARAMS \
	{"ctrlr_loss_timeout_sec", KW_PARAM_INT, "-l", \
	 "Seconds without a connection until the bdevs are removed; 0 or -1 for never", \
	 .min = (uint64_t)-1, .max = INT32_MAX}, \
	{"reconnect_delay_sec", KW_PARAM_UINT, "-o", \
	 "Seconds between attempts to reconnect; 0 for a pause that grows to one second", \
	 .max = INT32_MAX}, \
	{"fast_io_fail_timeout_sec", KW_PARAM_UINT, "-u", \
	 "Seconds without a connection until I/O fails instead of waiting", .max = INT32_MAX}
/* clang-format on */

extern const struct kw_rpc_param kw_multipath_params[];

/* What bdev_nvme_set_options has set, overridden by the KW_RECONNECT_PARAMS in `args`. */
int kw_controller_options(struct kw_nvme_options *options, const struct kw_args *args,
			  struct kw_error *err);

/* Rounds up, so that a short time-out does not turn into "the default". */
static inline uint32_t kw_timeout_ms_from_us(uint64_t timeout_us)
{
	return KW_MIN(timeout_us / 1000 + (timeout_us % 1000 != 0), INT32_MAX);
}

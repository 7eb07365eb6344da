/* The nvme bdev: each namespace of an attached NVMe controller as a disk. */
#pragma once

#include "bdev/backend.h"
#include "nvme/nvme.h"

/* The longest name to which "n" and any namespace ID can be added. */
#define KW_CONTROLLER_NAME_MAX (KW_BDEV_NAME_MAX - 11)

#define KW_PATHS_MAX 32

/* The `multipath` of an attach. */
enum kw_path_mode {
	KW_MODE_UNSTATED, /* That of the other paths, or else multipath. */
	KW_MODE_DISABLE,
	KW_MODE_FAILOVER,
	KW_MODE_MULTIPATH,
};

struct kw_path_policy {
	enum {
		KW_ACTIVE_PASSIVE,
		KW_ROUND_ROBIN,
		KW_QUEUE_DEPTH,
	} kind;
	uint32_t min_io;
	bool stays; /* Active-passive does not go back to an earlier path that returns. */
};

/* One way to a subsystem. Reactors hold references; the rest needs the control lock. */
struct kw_path {
	struct kw_nvme_ctrlr *ctrlr; /* NULL while its address is looked up. */
	atomic_uint references;
	LIST_HEAD(, kw_lane) lanes; /* Needs the controller's `lock`. */
	struct kw_controller *controller;
	struct kw_transport_id id;
	uint32_t rank;		     /* Active-passive prefers the lowest. */
	uint32_t newest_incarnation; /* Namespaces up to this one have been reported on. */
	struct kw_record *record;
	bool fails_over;
	bool attached;
	bool admitted; /* Its controller has been seen to go with those of the other paths. */
	bool refusal_logged;
	bool removed;
	struct kw_task detached;
	TAILQ_ENTRY(kw_path) link;
};

/* What a user attached under one name. Needs the control lock. */
struct kw_controller {
	char name[KW_CONTROLLER_NAME_MAX + 1];
	/* Held briefly, to change what reactors read when they open routes; never for I/O. */
	pthread_mutex_t lock;
	TAILQ_HEAD(, kw_path) paths;
	TAILQ_HEAD(, kw_nvme_disk) disks; /* The registered ones, by namespace ID. */
	enum kw_path_mode mode;
	struct kw_path_policy policy; /* Of new disks. */
	json_t *shared_params;	      /* What every path's recorded call must repeat. */
	json_t *own_uuid_nsids;	      /* See uuid.c. May be NULL. */
	uint64_t discovery_serial;    /* Of the discovery that made it, or 0. */
	struct kw_controller *predecessor;
	uint32_t last_rank;
	unsigned int leaving_paths;
	unsigned int references;
	bool removed;
	TAILQ_ENTRY(kw_controller) link;
};

/* The most that one command may cover on a path; 0 if it has no such command. */
struct kw_path_limits {
	uint32_t transfer_blocks;
	uint32_t zeroes_blocks;
	uint32_t unmap_blocks;
};

/* A disk as one path has it. */
struct kw_member {
	struct kw_path *path;
	struct kw_nvme_ns ns; /* As first seen, because reactors read it. */
	struct kw_path_limits limits;
	uint64_t block_count;
	uint32_t rank;
	TAILQ_ENTRY(kw_member) link;
};

struct kw_nvme_disk {
	struct kw_bdev bdev;
	struct kw_controller *controller;
	struct kw_nvme_ns ns; /* As its first path first saw it. */
	uint64_t latest_block_count;
	struct kw_record *policy_record;
	bool listed;
	TAILQ_ENTRY(kw_nvme_disk) link;

	/* Changed with the controller's `lock` */
	TAILQ_HEAD(, kw_member) members; /* In order of preference, and never empty. */
	struct kw_path_policy policy;
	uint32_t preferences; /* Counts the calls of bdev_nvme_set_preferred_path. */
	LIST_HEAD(, kw_nvme_channel) channels;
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
/* The same without an error, and including one that is still being attached. */
struct kw_controller *kw_controller_named(const char *name);
void kw_controller_release(struct kw_controller *controller);
/* Frees the name, and removes the disks and paths. May be repeated. */
void kw_controller_remove(struct kw_controller *controller);
/* Lengthens the bound on the program's end. */
void kw_controllers_allow_for(uint32_t shutdown_ms);

struct kw_attach;

/* The controller that may take this path, made if need be, with a reference for the caller. */
struct kw_controller *kw_controller_for(const struct kw_attach *attach, struct kw_error *err);
/* The last step of an attach: takes over its settings, and records its call. */
int kw_controller_accept(struct kw_path *path, const struct kw_attach *attach,
			 struct kw_error *err);

/* controller_rpc.c */

/* clang-format off */
#define KW_HOST_KEY_PARAMS \
	{"dhchap_key", KW_PARAM_STRING, .help = "Name of the key that this host proves"}, \
	{"dhchap_ctrlr_key", KW_PARAM_STRING, .help = "Name of the key that the target must prove"}
/* clang-format on */

int kw_controller_check_name(const char *name, struct kw_error *err);
/* Whether the path has every value that `wanted` gives. If not, says which, with -ENXIO. */
bool kw_path_matches(const struct kw_path *path, const struct kw_transport_id *wanted,
		     struct kw_error *err);

/* path.c: with the control lock, in an RPC handler or on a thread of the caller's own */

enum kw_attach_wait {
	KW_WAIT_FOR_PATH, /* The attach fails, and changes nothing, unless this path connects. */
	KW_WAIT_FOR_ANY,  /* Any path of the name will do. The others keep trying. */
	KW_WAIT_FOR_NONE, /* The path keeps trying, and its disks appear when it connects. */
};

/* Zeros ask for what bdev_nvme_attach_controller does by default, but record no call. */
struct kw_attach {
	const char *name;
	struct kw_nvme_options options;
	enum kw_attach_wait wait;
	/* With KW_WAIT_FOR_NONE and a numeric address: keeps the lock, as a control task must. */
	bool keeps_lock;
	enum kw_path_mode mode;
	const struct kw_path_policy *policy; /* NULL for that of the other paths, or the default. */
	json_t *params;			     /* Borrowed: the call to record, if any. */
	uint64_t discovery_serial;	     /* Of the discovery that asks, or 0. */
};

/* Adds a path to the controller of that name, or makes one. -EALREADY if it has that path. */
int kw_path_attach(const struct kw_attach *attach, struct kw_error *err);
/*
 * Removes the paths that match what `id` does not leave empty, and with the last one the
 * controller. Without `waits` it keeps the lock, and suits a control task.
 */
int kw_path_detach(const char *name, const struct kw_transport_id *id, bool waits,
		   struct kw_error *err);
/* The same for just this path. Keeps the lock. */
void kw_path_detach_one(struct kw_path *path);
/* Connects once more beside the path, with these keys, and leaves. Releases the lock meanwhile. */
int kw_path_try_keys(const struct kw_path *path, const struct kw_dhchap_credentials *keys,
		     struct kw_error *err);
/* Resets the path with that controller ID, or all if it is 0. Releases the lock meanwhile. */
int kw_controller_reset(struct kw_controller *controller, uint16_t cntlid, struct kw_error *err);
/* Only shuts it down. The controller's `leaving_paths` counts it meanwhile. */
void kw_path_start_detach(struct kw_path *path);
/* May be repeated. */
void kw_path_remove(struct kw_path *path);
/* The attached ones, oldest first; NULL gives the first, and follows the last. */
struct kw_path *kw_path_next(const struct kw_controller *controller, const struct kw_path *path);

/* Any thread may call these three. */
struct kw_path *kw_path_hold(struct kw_path *path);
void kw_path_release(struct kw_path *path);
struct kw_nvme_ctrlr_info kw_path_info(const struct kw_path *path);

/* join.c: with the control lock */

/* Fails unless its controller may serve beside those of the admitted paths. */
int kw_path_check_siblings(const struct kw_path *path, struct kw_error *err);
struct kw_path_limits kw_path_limits_for(const struct kw_nvme_ctrlr_info *info,
					 const struct kw_nvme_ns *ns);
/* Why a namespace cannot be another path to the disk, or NULL. */
const char *kw_nvme_disk_mismatch(const struct kw_nvme_disk *disk,
				  const struct kw_nvme_ctrlr_info *info,
				  const struct kw_nvme_ns *ns);

/* uuid.c: with the control lock */

/* The parameters that save a clash: of an attach, and of a discovery. */
#define KW_OWN_NSIDS "own_uuid_nsids"
#define KW_OWN_NAMESPACES "own_uuid_namespaces"

/* For a bdev that has its name, and is about to be registered. */
void kw_nvme_choose_uuid(struct kw_bdev_info *bdev, struct kw_controller *controller,
			 const struct kw_nvme_ctrlr_info *info, const struct kw_nvme_ns *ns);

/* disk.c: with the control lock */

extern const struct kw_bdev_ops kw_nvme_disk_ops;

/*
 * Makes the disks match the namespaces of all paths. Fails, having done the rest, if `new_path`
 * cannot be used in full. What is wrong with other paths is logged.
 */
int kw_nvme_disks_update(struct kw_controller *controller, const struct kw_path *new_path,
			 struct kw_error *err);
/* Adds the namespaces that a dormant path has inherited. */
int kw_nvme_disks_inherit(struct kw_path *path, struct kw_error *err);
/* Takes the path from every disk, and removes those that have no other. */
void kw_nvme_disks_leave(struct kw_path *path);
void kw_nvme_disks_remove(struct kw_controller *controller);
/* For disks that the block layer has unregistered itself. */
void kw_nvme_disks_forget(struct kw_controller *controller);
/* NULL if the path does not have the disk. */
struct kw_member *kw_nvme_disk_member(const struct kw_nvme_disk *disk, const struct kw_path *path);
void kw_nvme_disk_set_policy(struct kw_nvme_disk *disk, const struct kw_path_policy *policy);
void kw_nvme_disk_prefer(struct kw_nvme_disk *disk, struct kw_member *member);

/* channel.c and io.c: the bdev's operations on a reactor */

int kw_nvme_disk_open_channel(struct kw_bdev_channel *public, struct kw_error *err);
kw_status kw_nvme_disk_submit(struct kw_bdev_channel *channel, struct kw_io *io);
void kw_nvme_disk_cancel(struct kw_bdev_channel *public);
void kw_nvme_disk_close_channel(struct kw_bdev_channel *public, struct kw_task *closed);

/* Control code, with the controller's `lock`: the members or the policy have changed. */
void kw_nvme_disk_tell_channels(struct kw_nvme_disk *disk);

struct kw_path_use {
	const struct kw_path *path;
	unsigned int reactor_id;
	uint8_t ana_state;
	bool connected;
	bool current;
};

/* Control code: visits each path of each open channel. */
void kw_nvme_disk_visit_uses(const struct kw_nvme_disk *disk,
			     void (*visit)(const struct kw_path_use *, void *), void *context);

/* discovered.c */

bool kw_nvme_disk_prepare_reference(const struct kw_bdev *bdev);

/* handover.c: with the control lock */

/* Attaches a dormant path as the predecessor had it. */
int kw_path_inherit(struct kw_path *path, struct kw_error *err);
/* Makes a new disk like the predecessor's, if there is one. */
int kw_nvme_disk_inherit(struct kw_bdev *bdev, struct kw_error *err);
json_t *kw_nvme_disk_offer(const struct kw_bdev *bdev, struct kw_error *err);
json_t *kw_nvme_disk_pack(struct kw_bdev *bdev);
int kw_nvme_disk_unpack(struct kw_bdev *bdev, json_t *content);

/* multipath_rpc.c */

extern const struct kw_rpc_param kw_multipath_params[];

/* Changes the policy if `args` has `multipath_opts`. */
int kw_path_policy_read(struct kw_path_policy *policy, const struct kw_args *args,
			struct kw_error *err);

/* describe.c: replies, with the control lock */

json_t *kw_nvme_describe_id(const struct kw_transport_id *id);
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

/* As bdev_nvme_set_options has set it. */
struct kw_path_policy kw_default_policy(void);
/* What bdev_nvme_set_options has set, overridden by the KW_RECONNECT_PARAMS in `args`. */
int kw_controller_options(struct kw_nvme_options *options, const struct kw_args *args,
			  struct kw_error *err);

/* Rounds up, so that a short time-out does not turn into "the default". */
static inline uint32_t kw_timeout_ms_from_us(uint64_t timeout_us)
{
	return KW_MIN(timeout_us / 1000 + (timeout_us % 1000 != 0), INT32_MAX);
}

/* Ceph images as bdevs. Reactors start I/O, and every call that waits for Ceph is a job. */
#pragma once

#include <errno.h>
#include <keelway/bdev.h>
#include <rbd/librbd.h>
#include <stdatomic.h>
#include <sys/queue.h>

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* Less than the minute after which rpc.py gives up. */
#define CALL_TIMEOUT_MS 50000

/* job.c (control code) */

/* An object has one job, so its calls to Ceph come one after another. */
struct job {
	struct keelway_task task;
	const char *core_mask; /* Optional: where Ceph's new threads go. */
	int (*work)(struct job *job, struct keelway_error *err); /* May block. 0 or -1. */
	/* Control code, which may free the job or start it again. */
	void (*after)(struct job *job);
	struct waiter *waiter; /* NULL unless a handler still wants the result. */
	bool is_running;
	int status;
	struct keelway_error error;
};

void job_start(struct job *job, int (*work)(struct job *job, struct keelway_error *err),
	       void (*after)(struct job *job));
/* Handlers only. Returns the status of a running job, or -1 if that goes on without the caller. */
int job_wait(struct job *job, struct keelway_error *err);
bool jobs_are_over(void);

static inline bool job_has_served_caller(const struct job *job)
{
	return job->status == 0 && job->waiter;
}

/* settings.c */

/* In a job. `options` may be NULL. */
int settings_apply(rados_t rados, json_t *options, struct keelway_error *err);
/* Whether the user has turned off the time-out of I/O. */
bool settings_wait_for_ever(rados_t rados);
/* In a job. Fails if the image or its pool overrides a setting that must hold. */
int settings_check_image(rbd_image_t image, struct keelway_error *err);
/* A copy of the options that is fit to be shown. NULL gives NULL. */
json_t *settings_without_secrets(json_t *options);

/* cluster.c (control code) */

/* A connection: a registered one, or a bdev's own. */
struct cluster {
	struct job job;
	rados_t rados;
	json_t *params; /* As bdev_rbd_register_cluster names them. Never changes. */
	unsigned int references;
	unsigned int bdev_count; /* One that is deleted, and still closing, is only a reference. */
	struct keelway_record *record;
	TAILQ_ENTRY(cluster) link;
};

/* Handlers only. A new reference to the cluster that a call of bdev_rbd_create asks for. */
struct cluster *cluster_for_bdev(const struct keelway_call *call, struct keelway_error *err);
void cluster_release(struct cluster *cluster);
/* Adds to a bdev's description. */
void cluster_describe(const struct cluster *cluster, json_t *description);
void clusters_stop(void);

json_t *cluster_register(const struct keelway_call *call, struct keelway_error *err);
json_t *cluster_unregister(const struct keelway_call *call, struct keelway_error *err);
json_t *cluster_list(const struct keelway_call *call, struct keelway_error *err);

/* disk.c (control code) */

struct disk {
	/* For I/O, on any thread */
	rbd_image_t image;
	_Atomic uint64_t size_bytes; /* Less than the bdev's if someone has shrunk the image. */
	_Atomic time_t last_complaint;
	char *pool_name;
	char *image_name;

	struct job job;
	struct cluster *cluster;
	struct keelway_bdev *bdev; /* NULL before its creation and after its end. */
	rados_ioctx_t pool;
	char identity[128];
	bool read_only;
	uint64_t stripe_bytes;
	bool is_deleted;
	bool *has_closed; /* A waiting bdev_rbd_delete's. */
	uint64_t wanted_bytes;
	bool is_handed_over;
	bool has_let_go;

	bool is_watched;
	uint64_t watch;
	struct keelway_task notice;
	atomic_bool is_notice_posted;
	bool may_have_changed;
};

json_t *disk_create(const struct keelway_call *call, struct keelway_error *err);
json_t *disk_delete(const struct keelway_call *call, struct keelway_error *err);
json_t *disk_resize(const struct keelway_call *call, struct keelway_error *err);

/* io.c */

/* The most that every librbd takes. Later ones take more, but not across two objects. */
#define COMPARE_AND_WRITE_BYTES 512

enum keelway_status io_submit(struct keelway_channel *channel, struct keelway_io *io);

/* For functions that return a pointer. */
#define FAIL_NULL(...) (keelway_fail(__VA_ARGS__), NULL)

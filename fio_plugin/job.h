/*
 * One fio job's I/O. The job's thread is an embedded reactor with a channel to each of its bdevs,
 * and makes all of these calls. Nothing here knows fio's structures.
 */
#pragma once

#include "util/util.h"

struct kw_job;

struct kw_job_options {
	unsigned int depth;
	unsigned int disk_count;
	bool write_through;
	const atomic_bool *interrupted; /* Once it is set, I/O that is stuck is given up. */
};

/* Returns NULL if there is no memory. Open every disk, and then start. */
struct kw_job *kw_job_create(const struct kw_job_options *options);
int kw_job_open(struct kw_job *job, unsigned int disk, const char *name, struct kw_error *err);
int kw_job_start(struct kw_job *job, struct kw_error *err);
/* Takes a job in any state, and waits a bounded time for its I/O. */
void kw_job_destroy(struct kw_job *job);

/* Replaces the job's data buffers. They last until then or its end. NULL if there is no memory. */
void *kw_job_alloc_buffers(struct kw_job *job, size_t size, struct kw_error *err);

enum kw_job_op {
	KW_JOB_READ,
	KW_JOB_WRITE,
	KW_JOB_TRIM,
	KW_JOB_SYNC,
};

struct kw_job_io {
	unsigned int slot; /* Below the depth, and not in use. */
	unsigned int disk;
	enum kw_job_op op;
	void *buffer;
	uint64_t offset_bytes;
	uint64_t length_bytes;
};

struct kw_job_result {
	unsigned int slot;
	int error;	   /* 0 or an errno. */
	const char *cause; /* Of the error. */
};

/* True if the I/O has already succeeded. Otherwise it gets a result, even if it has failed. */
bool kw_job_submit(struct kw_job *job, const struct kw_job_io *io);
/* Waits until `count` results are ready or no more can come, and returns how many are. */
unsigned int kw_job_wait(struct kw_job *job, unsigned int count);
/* The oldest result that is ready. */
struct kw_job_result kw_job_take_result(struct kw_job *job);

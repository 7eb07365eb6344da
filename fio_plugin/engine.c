/* The entry points that fio calls. */
#include "job.h"
#include "runtime.h"
#include "setup.h"

/* fio looks this name up in an engine that it loads by path. */
__attribute__((visibility("default"))) extern struct ioengine_ops ioengine;

/* By thread number. It outlives the jobs, because signal handlers and other jobs look at it. */
static struct {
	atomic_bool interrupted;
	atomic_bool finished;
} job_states[REAL_MAX_JOBS + 1];

/* fio asks for the details of an error right after it has taken the event. */
static _Thread_local const char *last_cause;

/* Life cycle */

static bool needs_bdevs(const struct thread_data *td)
{
	if (td->io_ops != &ioengine || job_states[td->thread_number].finished)
		return false;
	return td->runstate != TD_REAPED && !(td->terminate && td->runstate == TD_NOT_CREATED);
}

/* The last job shuts the controllers down, since fio's server ends a run with _exit(). */
static void finish(struct thread_data *td)
{
	job_states[td->thread_number].finished = true;
	if (!td->o.use_thread)
		return;
	for (unsigned int i = 0; i < thread_number; i++) {
		if (needs_bdevs(tnumber_to_td(i)))
			return;
	}
	kw_fio_stop();
}

static int report(struct thread_data *td, const struct kw_error *err)
{
	/* JSON-RPC's own codes are not errnos. */
	int error = err->code < 0 && err->code >= -EHWPOISON ? -err->code : EINVAL;

	log_err("keelway: job '%s': %s\n", td->o.name, err->message);
	td_verror(td, error, "keelway");
	return 1;
}

/* Runs on fio's main thread, or with create_serialize=0 on the job's own after engine_init(). */
static int engine_setup(struct thread_data *td)
{
	struct kw_error err;

	if (td->io_ops_data || kw_fio_prepare(td, &err) == 0)
		return 0;
	report(td, &err);
	finish(td);
	return 1;
}

static int start_job(struct thread_data *td, struct kw_error *err)
{
	const struct kw_job_options options = {
		.depth = td->o.iodepth,
		.disk_count = td->files_index,
		.write_through = td->o.sync_io != 0,
		.interrupted = &job_states[td->thread_number].interrupted,
	};
	struct kw_job *job = kw_job_create(&options);

	if (!job)
		return kw_fail(err, -ENOMEM, "out of memory");
	td->io_ops_data = job;
	for (unsigned int i = 0; i < td->files_index; i++) {
		if (kw_job_open(job, i, td->files[i]->file_name, err) < 0)
			return -1;
		td->files[i]->engine_data = job;
		td->files[i]->engine_pos = i;
	}
	return kw_job_start(job, err);
}

static int engine_init(struct thread_data *td)
{
	struct kw_error err;

	if (kw_fio_prepare(td, &err) < 0 || start_job(td, &err) < 0)
		return report(td, &err);
	return 0;
}

/* May run in a signal handler. */
static void engine_terminate(struct thread_data *td)
{
	job_states[td->thread_number].interrupted = true;
}

static void engine_cleanup(struct thread_data *td)
{
	if (td->io_ops_data)
		kw_job_destroy(td->io_ops_data);
	finish(td);
}

/* There is no iomem_free: fio calls that while I/O may be in flight, so the job frees them. */
static int engine_iomem_alloc(struct thread_data *td, size_t size)
{
	struct kw_error err;

	td->orig_buffer = kw_job_alloc_buffers(td->io_ops_data, size, &err);
	return td->orig_buffer ? 0 : report(td, &err);
}

/* Files. Each bdev stays open for the whole job. */

static int engine_open_file(struct thread_data *td, struct fio_file *file)
{
	struct kw_error err;

	if (file->engine_data)
		return 0;
	kw_error_set(&err, -ENODEV,
		     "%s was added after the job began; name it in filename=, or remove "
		     "read_iolog_chunked",
		     file->file_name);
	return report(td, &err);
}

/* Without this, fio would act on a file that happens to have the bdev's name. */
static int engine_leave_file_alone(struct thread_data *td, struct fio_file *file)
{
	return 0;
}

/* I/O */

static enum fio_q_status engine_queue(struct thread_data *td, struct io_u *io_u)
{
	struct kw_job_io io = {.slot = io_u->index, .disk = io_u->file->engine_pos};

	if (ddir_rw(io_u->ddir)) {
		static const enum kw_job_op ops[] = {
			[DDIR_READ] = KW_JOB_READ,
			[DDIR_WRITE] = KW_JOB_WRITE,
			[DDIR_TRIM] = KW_JOB_TRIM,
		};

		io.op = ops[io_u->ddir];
		io.buffer = io_u->xfer_buf;
		io.offset_bytes = io_u->offset;
		io.length_bytes = io_u->xfer_buflen;
	} else {
		io.op = KW_JOB_SYNC;
	}
	return kw_job_submit(td->io_ops_data, &io) ? FIO_Q_COMPLETED : FIO_Q_QUEUED;
}

/* fio's only time-out is zero, and comes with a `min` of zero. */
static int engine_getevents(struct thread_data *td, unsigned int min, unsigned int max,
			    const struct timespec *timeout)
{
	unsigned int ready = kw_job_wait(td->io_ops_data, min);

	/*
	 * By default fio asks for one at a time. Giving it all that are ready saves it a clock
	 * reading for each, and keeps the wait for their turn out of their latency.
	 */
	if (td->o.iodepth_batch_complete_max == 1)
		return (int)ready;
	return (int)KW_MIN(ready, max);
}

/* fio takes each event once, in order. */
static struct io_u *engine_event(struct thread_data *td, int event)
{
	struct kw_job_result result = kw_job_take_result(td->io_ops_data);
	struct io_u *io_u = td->io_u_all.io_us[result.slot];

	if (kw_likely(!result.error))
		return io_u;
	io_u->error = result.error;
	last_cause = result.cause;
	/* fio itself overlooks the error of a queued sync. */
	if (ddir_sync(io_u->ddir)) {
		log_err("fio: sync of %s failed: %s\n", io_u->file->file_name, result.cause);
		td_verror(td, result.error, "sync");
	}
	return io_u;
}

static char *engine_errdetails(struct io_u *io_u)
{
	return strdup(last_cause ? last_cause : "no details");
}

struct ioengine_ops ioengine = {
	.name = "spdk_bdev",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_RAWIO | FIO_MEMALIGN | FIO_DISKLESSIO | FIO_NOEXTEND | FIO_NODISKUTIL,
	.setup = engine_setup,
	.init = engine_init,
	.terminate = engine_terminate,
	.cleanup = engine_cleanup,
	.iomem_alloc = engine_iomem_alloc,
	.open_file = engine_open_file,
	.invalidate = engine_leave_file_alone,
	.unlink_file = engine_leave_file_alone,
	.queue = engine_queue,
	.getevents = engine_getevents,
	.event = engine_event,
	.errdetails = engine_errdetails,
	.options = kw_fio_option_table,
	.option_struct_size = sizeof(struct kw_fio_options),
};

/* Runs in fio, and also in every other program that inherits LD_PRELOAD. */
__attribute__((constructor)) static void engine_load(void)
{
	if (!register_ioengine)
		return;

	const char *running = fio_version_string ? fio_version_string : "an unknown fio";
	if (strcmp(running, KW_FIO_VERSION) == 0) {
		register_ioengine(&ioengine);
		return;
	}
	fprintf(stderr,
		"keelway: this engine was built for %s and cannot run in %s; rebuild it with "
		"meson's fio_source option naming the source of that fio\n",
		KW_FIO_VERSION, running);
	/* Every fio checks this field before it calls an engine. */
	ioengine.version = 0;
}

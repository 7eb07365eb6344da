/* Calls that wait for Ceph, each on a thread of its own so that it holds up nothing else. */
#include "rbd.h"

#include <pthread.h>

struct waiter {
	bool is_done;
	int status;
	struct keelway_error *err;
};

static unsigned int running_count;

static void finish(struct keelway_task *task)
{
	struct job *job = CONTAINER_OF(task, struct job, task);

	running_count--;
	job->is_running = false;
	if (job->waiter) {
		job->waiter->is_done = true;
		job->waiter->status = job->status;
		if (job->status != 0)
			*job->waiter->err = job->error;
	}
	job->after(job);
}

static void do_work(void *arg)
{
	struct job *job = arg;

	job->status = job->work(job, &job->error);
}

static void *run(void *arg)
{
	struct job *job = arg;

	if (!job->core_mask)
		do_work(job);
	else if (keelway_run_on_cores(job->core_mask, do_work, job, &job->error) != 0)
		job->status = -1;
	job->task.run = finish;
	keelway_post_control(&job->task);
	return NULL;
}

/* A worker only passes on its cores. Files need the workers, and an outage could take them all. */
static void launch(struct keelway_task *task)
{
	struct job *job = CONTAINER_OF(task, struct job, task);
	pthread_t thread;

	if (pthread_create(&thread, NULL, run, job) == 0)
		pthread_detach(thread);
	else
		run(job);
}

void job_start(struct job *job, int (*work)(struct job *job, struct keelway_error *err),
	       void (*after)(struct job *job))
{
	running_count++;
	job->work = work;
	job->after = after;
	job->waiter = NULL;
	job->is_running = true;
	job->task.run = launch;
	keelway_post_worker(&job->task);
}

static bool is_done(void *waiter)
{
	return ((struct waiter *)waiter)->is_done;
}

int job_wait(struct job *job, struct keelway_error *err)
{
	struct waiter waiter = {.err = err};

	job->waiter = &waiter;
	keelway_wait(is_done, &waiter, CALL_TIMEOUT_MS);
	/* Then the job may be gone, and job_start() forgets the waiter if it is not. */
	if (waiter.is_done)
		return waiter.status; // NOLINT(clang-analyzer-core.StackAddressEscape)
	job->waiter = NULL;
	return keelway_fail(err, -ETIMEDOUT, "Ceph has not answered; check the cluster's health");
}

bool jobs_are_over(void)
{
	return running_count == 0;
}

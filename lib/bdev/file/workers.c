/* The threads that make the calls a reactor must not. Posting takes no lock. */
#include "bdev/file/file.h"

#include <semaphore.h>

#define MAX_WORKERS 256

/* Newest first. */
static struct kw_task *_Atomic posted;
/* Counts the tasks that no worker has yet woken for. */
static sem_t backlog;

/* Only workers and control code take this. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kw_task *oldest;
static unsigned int thread_count;
static atomic_uint idle_count;

static void *work(void *unused);

/* With the lock. Returns 0 or -errno. */
static int add_worker(void)
{
	pthread_t thread;
	int result = kw_thread_start(&thread, "file_worker", KW_UNPINNED, work, NULL);

	if (result < 0)
		return result;
	pthread_detach(thread);
	thread_count++;
	idle_count++;
	return 0;
}

void kw_workers_post(struct kw_task *task)
{
	struct kw_task *newest = atomic_load(&posted);

	do
		task->next = newest;
	while (!atomic_compare_exchange_weak(&posted, &newest, task));
	sem_post(&backlog);
}

static struct kw_task *take_task(void)
{
	pthread_mutex_lock(&lock);

	struct kw_task *task = oldest ? NULL : atomic_exchange(&posted, NULL);

	while (task) {
		struct kw_task *older = task->next;

		task->next = oldest;
		oldest = task;
		task = older;
	}
	task = oldest;
	assert(task);
	oldest = task->next;
	/* This task may never end, so someone else has to be there for the next. */
	if (--idle_count == 0 && thread_count < MAX_WORKERS)
		add_worker();
	pthread_mutex_unlock(&lock);
	return task;
}

static void *work(void *unused)
{
	for (;;) {
		if (sem_wait(&backlog) < 0)
			continue;

		struct kw_task *task = take_task();

		task->run(task);
		idle_count++;
	}
	return NULL;
}

int kw_workers_start(struct kw_error *err)
{
	int result = 0;

	pthread_mutex_lock(&lock);
	if (thread_count == 0) {
		sem_init(&backlog, 0, 0);
		result = add_worker();
	}
	pthread_mutex_unlock(&lock);
	if (result < 0)
		return kw_fail(err, result,
			       "cannot start a thread for file I/O; raise the limit on processes");
	return 0;
}

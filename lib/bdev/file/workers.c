/* The threads that make the calls a reactor must not. Posting takes no lock. */
#include "bdev/file/file.h"

#include <semaphore.h>

/* Newest first. */
static struct kw_task *_Atomic posted;
/* Counts the tasks that no worker has yet woken for. */
static sem_t backlog;

/* Only workers and control code take this. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kw_task *oldest;
static unsigned int thread_count;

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
	}
	return NULL;
}

int kw_workers_start(struct kw_error *err)
{
	int result = 0;

	pthread_mutex_lock(&lock);
	if (thread_count == 0)
		sem_init(&backlog, 0, 0);
	while (result == 0 && thread_count < KW_FILE_WORKERS) {
		pthread_t thread;

		result = kw_thread_start(&thread, "file_worker", KW_UNPINNED, work, NULL);
		if (result == 0) {
			pthread_detach(thread);
			thread_count++;
		}
	}
	pthread_mutex_unlock(&lock);
	if (result < 0)
		return kw_fail(err, result,
			       "cannot start %d threads for file I/O; raise the limit on processes",
			       KW_FILE_WORKERS);
	return 0;
}

/* Threads for what a reactor must not do: block, or compute for long. Posting takes no lock. */
#include "reactor/internal.h"

#include <assert.h>
#include <errno.h>
#include <openssl/crypto.h>
#include <semaphore.h>

struct pool {
	const char *thread_name;
	unsigned int max_threads;
	kw_mailbox posted;
	sem_t backlog; /* Counts the tasks that no worker has yet woken for. */

	pthread_mutex_t lock; /* Only workers and control code take this. */
	struct kw_task *oldest;
	unsigned int thread_count;
	atomic_uint idle_count;
};

static struct pool blocking = {"file_worker", 256, .lock = PTHREAD_MUTEX_INITIALIZER};
static struct pool computing = {"crypto_worker", 4, .lock = PTHREAD_MUTEX_INITIALIZER};

static void *work(void *arg);

/* With the lock. Returns 0 or -errno. */
static int add_worker(struct pool *pool)
{
	int result = kw_thread_spawn(pool->thread_name, work, pool);

	if (result < 0)
		return result;
	pool->thread_count++;
	pool->idle_count++;
	return 0;
}

static void post(struct pool *pool, struct kw_task *task)
{
	if (kw_stand_in) {
		kw_mailbox_push(&kw_stand_in->worker_tasks, task);
		return;
	}
	kw_mailbox_push(&pool->posted, task);
	sem_post(&pool->backlog);
}

static struct kw_task *take_task(struct pool *pool)
{
	pthread_mutex_lock(&pool->lock);
	struct kw_task *task = pool->oldest ? pool->oldest : kw_mailbox_take(&pool->posted);

	assert(task);
	pool->oldest = task->next;
	/* This task may never end, so someone else has to be there for the next. */
	if (--pool->idle_count == 0 && pool->thread_count < pool->max_threads)
		add_worker(pool);
	pthread_mutex_unlock(&pool->lock);
	return task;
}

static void *work(void *arg)
{
	struct pool *pool = arg;

	for (;;) {
		if (sem_wait(&pool->backlog) < 0)
			continue;

		struct kw_task *task = take_task(pool);

		task->run(task);
		pool->idle_count++;
	}
	return NULL;
}

static int start(struct pool *pool, struct kw_error *err)
{
	int result = 0;

	pthread_mutex_lock(&pool->lock);
	if (pool->thread_count == 0) {
		sem_init(&pool->backlog, 0, 0);
		result = add_worker(pool);
	}
	pthread_mutex_unlock(&pool->lock);
	if (result < 0)
		return kw_fail(err, result,
			       "cannot start a %s thread; raise the limit on processes",
			       pool->thread_name);
	return 0;
}

int kw_workers_start(struct kw_error *err)
{
	return start(&blocking, err);
}

void kw_workers_post(struct kw_task *task)
{
	post(&blocking, task);
}

int kw_crypto_workers_start(struct kw_error *err)
{
	/* Workers outlive main(), and must not find OpenSSL dismantled. Its first use decides. */
	if (!OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL))
		return kw_fail(err, -ENOTSUP, "OpenSSL cannot start; check its configuration");
	return start(&computing, err);
}

void kw_crypto_workers_post(struct kw_task *task)
{
	post(&computing, task);
}

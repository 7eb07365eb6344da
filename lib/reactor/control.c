/* The control lock, and the thread that runs control code on the reactors' behalf. */
#include "reactor/internal.h"

#include <errno.h>
#include <semaphore.h>
#include <time.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static kw_mailbox mailbox;
static sem_t posted;
static pthread_t thread;
static bool stopping;

void kw_control_lock(void)
{
	pthread_mutex_lock(&lock);
}

bool kw_control_lock_within(uint32_t timeout_ms)
{
	/* ThreadSanitizer does not know the call that takes the monotonic clock. */
	struct timespec deadline = kw_deadline_after(CLOCK_REALTIME, timeout_ms);

	return pthread_mutex_timedlock(&lock, &deadline) == 0;
}

void kw_control_unlock(void)
{
	pthread_cond_broadcast(&changed);
	pthread_mutex_unlock(&lock);
}

bool kw_control_wait(bool (*done)(void *arg), void *arg, uint32_t timeout_ms)
{
	struct timespec deadline = kw_deadline_after(CLOCK_MONOTONIC, timeout_ms);

	/* The caller's changes so far may be what another waiter needs. */
	pthread_cond_broadcast(&changed);
	while (!done(arg)) {
		if (pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &deadline) ==
		    ETIMEDOUT)
			return done(arg);
	}
	return true;
}

void kw_control_post(struct kw_task *task)
{
	if (kw_stand_in) {
		kw_mailbox_push(&kw_stand_in->control_tasks, task);
		return;
	}
	kw_mailbox_push(&mailbox, task);
	sem_post(&posted);
}

static void *run_tasks(void *unused)
{
	while (!stopping) {
		sem_wait(&posted);
		for (struct kw_task *task = kw_mailbox_take(&mailbox); task;) {
			struct kw_task *next = task->next;

			kw_control_lock();
			task->run(task);
			kw_control_unlock();
			task = next;
		}
	}
	return NULL;
}

int kw_control_start(void)
{
	stopping = false;
	sem_init(&posted, 0, 0);
	return kw_thread_start(&thread, "kw_control", KW_UNPINNED, run_tasks, NULL);
}

static void set_stopping(struct kw_task *task)
{
	stopping = true;
}

void kw_control_stop(void)
{
	static struct kw_task stop = {.run = set_stopping};

	kw_control_post(&stop);
	pthread_join(thread, NULL);
}

/* A thread and a bounded queue for each sink that can block, so that nobody else waits for it. */
#include "util/log_private.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define QUEUE_BYTES KW_MIB
/* Room beyond that, which only errors get. */
#define ERROR_BYTES (256 * KW_KIB)

struct line {
	STAILQ_ENTRY(line) link;
	struct timespec when;
	enum kw_log_level level;
	size_t size;
	char text[];
};

struct queue {
	atomic_bool is_started;
	enum kw_log_sink sink;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	STAILQ_HEAD(, line) lines;
	_Atomic size_t bytes; /* With the line that is being written. */
	uint64_t dropped;
};

static struct queue queues[KW_LOG_SYSLOG + 1];

bool kw_log_queue_add(enum kw_log_sink sink, enum kw_log_level level, const struct timespec *when,
		      const char *text)
{
	struct queue *queue = &queues[sink];
	size_t room = QUEUE_BYTES + (level == KW_LOG_ERROR ? ERROR_BYTES : 0);
	size_t size = sizeof(struct line) + strlen(text) + 1;

	if (!queue->is_started)
		return false;
	pthread_mutex_lock(&queue->lock);
	struct line *line = queue->bytes + size <= room ? malloc(size) : NULL;

	if (line) {
		*line = (struct line){.when = *when, .level = level, .size = size};
		memcpy(line->text, text, size - sizeof(*line));
		STAILQ_INSERT_TAIL(&queue->lines, line, link);
		queue->bytes += size;
	} else {
		queue->dropped++;
		kw_log_omitted++;
	}
	pthread_mutex_unlock(&queue->lock);
	pthread_cond_broadcast(&queue->changed);
	return true;
}

/* Both are called with the lock, and release it while they write. */

static void write_first(struct queue *queue)
{
	struct line *line = STAILQ_FIRST(&queue->lines);

	pthread_mutex_unlock(&queue->lock);
	kw_log_write(queue->sink, line->level, &line->when, line->text);
	pthread_mutex_lock(&queue->lock);
	STAILQ_REMOVE_HEAD(&queue->lines, link);
	queue->bytes -= line->size;
	free(line);
}

static void report_dropped(struct queue *queue)
{
	uint64_t count = queue->dropped;
	struct timespec now;
	char text[128];

	pthread_mutex_unlock(&queue->lock);
	snprintf(text, sizeof(text), "Left out %" PRIu64 " lines, because the log was not read",
		 count);
	clock_gettime(CLOCK_REALTIME, &now);
	kw_log_write(queue->sink, KW_LOG_WARNING, &now, text);
	pthread_mutex_lock(&queue->lock);
	queue->dropped -= count;
}

static void *write_lines(void *arg)
{
	struct queue *queue = arg;

	pthread_mutex_lock(&queue->lock);
	for (;;) {
		if (queue->dropped > 0 && queue->bytes < QUEUE_BYTES / 2) {
			report_dropped(queue);
		} else if (queue->bytes > 0) {
			write_first(queue);
		} else {
			pthread_cond_broadcast(&queue->changed);
			pthread_cond_wait(&queue->changed, &queue->lock);
		}
	}
	return NULL;
}

int kw_log_queue_start(enum kw_log_sink sink, kw_log_spawn *spawn)
{
	struct queue *queue = &queues[sink];

	queue->sink = sink;
	pthread_mutex_init(&queue->lock, NULL);
	pthread_cond_init(&queue->changed, NULL);
	STAILQ_INIT(&queue->lines);
	int status = spawn(sink == KW_LOG_SYSLOG ? "kw_syslog" : "kw_stderr", write_lines, queue);

	queue->is_started = status == 0;
	return status;
}

bool kw_log_queue_is_empty(enum kw_log_sink sink)
{
	return queues[sink].bytes == 0;
}

void kw_log_queue_flush(enum kw_log_sink sink, const struct timespec *deadline)
{
	struct queue *queue = &queues[sink];

	if (!queue->is_started)
		return;
	pthread_mutex_lock(&queue->lock);
	while ((queue->bytes > 0 || queue->dropped > 0) &&
	       pthread_cond_clockwait(&queue->changed, &queue->lock, CLOCK_MONOTONIC, deadline) ==
		       0)
		continue;
	pthread_mutex_unlock(&queue->lock);
}

/* The log's rate limit. Each call site has its own, so a flood hides no other kind of line. */
#include "util/log_private.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define WINDOW_SECONDS 2
#define LINES_PER_WINDOW 100
#define MAX_SITES 256
#define SAMPLE_SIZE 400

/* A call site that has logged in the current window. */
struct site {
	const void *caller;
	const char *format;
	enum kw_log_level level;
	uint64_t lines;
	char last_omitted[SAMPLE_SIZE];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t window_opened = PTHREAD_COND_INITIALIZER;
static struct site sites[MAX_SITES];
static size_t site_count;
static atomic_bool is_limiting;
static _Thread_local bool is_exempt;

void kw_log_exempt_thread(void)
{
	is_exempt = true;
}

/* NULL if there is no room. */
static struct site *find_site(const void *caller, const char *format, enum kw_log_level level)
{
	for (struct site *site = sites; site < sites + site_count; site++) {
		if (site->caller == caller && site->format == format && site->level == level)
			return site;
	}
	if (site_count == MAX_SITES)
		return NULL;
	if (site_count == 0)
		pthread_cond_signal(&window_opened);
	sites[site_count] = (struct site){.caller = caller, .format = format, .level = level};
	return &sites[site_count++];
}

bool kw_log_limit_admits(const void *caller, const char *format, enum kw_log_level level,
			 const char *message)
{
	if (!is_limiting || is_exempt || level == KW_LOG_DEBUG)
		return true;
	pthread_mutex_lock(&lock);
	struct site *site = find_site(caller, format, level);
	bool admits = !site || ++site->lines <= LINES_PER_WINDOW;

	if (!admits) {
		snprintf(site->last_omitted, SAMPLE_SIZE, "%.*s", SAMPLE_SIZE - 1, message);
		kw_log_omitted++;
	}
	pthread_mutex_unlock(&lock);
	return admits;
}

static void report(const struct site *site)
{
	char message[KW_LOG_MESSAGE_SIZE];

	if (site->lines <= LINES_PER_WINDOW)
		return;
	snprintf(message, sizeof(message), "Left out %" PRIu64 " lines like this one: %s",
		 site->lines - LINES_PER_WINDOW, site->last_omitted);
	kw_log_emit(site->level, message);
}

void kw_log_limit_flush(void)
{
	static pthread_mutex_t reporting = PTHREAD_MUTEX_INITIALIZER;
	static struct site ended[MAX_SITES];

	/* From a copy, so that nobody who logs waits for these writes. */
	pthread_mutex_lock(&reporting);
	pthread_mutex_lock(&lock);
	size_t count = site_count;

	memcpy(ended, sites, count * sizeof(*sites));
	site_count = 0;
	pthread_mutex_unlock(&lock);
	for (size_t i = 0; i < count; i++)
		report(&ended[i]);
	pthread_mutex_unlock(&reporting);
}

static void *end_windows(void *unused)
{
	for (;;) {
		pthread_mutex_lock(&lock);
		while (site_count == 0)
			pthread_cond_wait(&window_opened, &lock);
		pthread_mutex_unlock(&lock);
		nanosleep(&(struct timespec){.tv_sec = WINDOW_SECONDS}, NULL);
		kw_log_limit_flush();
	}
	return NULL;
}

int kw_log_limit_start(kw_log_spawn *spawn)
{
	int status = spawn("kw_log_limit", end_windows, NULL);

	is_limiting = status == 0;
	return status;
}

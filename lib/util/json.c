/*
 * jansson when memory runs out. A member that cannot be added is simply missing, its writer leaves
 * out a name, and its reader overruns a token that it could not store. So failures are noted here,
 * for those who are about to trust a value, and the reader is never allowed to see one.
 */
#include "util/json.h"
#include "util/util.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* For the reader's last piece of input, in which it may double the room for a token or a list. */
static alignas(max_align_t) char rescue[16 * KW_MIB];
static size_t rescue_used;
static pthread_mutex_t rescue_lock = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local bool has_failed;
static _Thread_local bool is_reading;
static _Thread_local bool holds_rescue;

static void *take_from_rescue(size_t size)
{
	if (!holds_rescue) {
		pthread_mutex_lock(&rescue_lock);
		holds_rescue = true;
		rescue_used = 0;
	}
	if (size > sizeof(rescue) - rescue_used)
		return NULL;
	void *block = rescue + rescue_used;

	rescue_used += kw_round_up(size, alignof(max_align_t));
	return block;
}

static void *allocate(size_t size)
{
	void *block = malloc(size);

	if (block)
		return block;
	has_failed = true;
	return is_reading ? take_from_rescue(size) : NULL;
}

static void release(void *block)
{
	if ((uintptr_t)block - (uintptr_t)rescue >= sizeof(rescue))
		free(block);
}

__attribute__((constructor)) static void watch_allocations(void)
{
	json_set_alloc_funcs(allocate, release);
}

bool kw_json_ran_out(void)
{
	bool answer = has_failed;

	has_failed = false;
	return answer;
}

void kw_json_forget_failures(void)
{
	has_failed = false;
}

static size_t feed_reader(void *buffer, size_t size, void *arg)
{
	struct iovec *rest = arg;

	size = holds_rescue ? 0 : KW_MIN(size, rest->iov_len);
	if (size == 0)
		return 0;
	memcpy(buffer, rest->iov_base, size);
	rest->iov_base = (char *)rest->iov_base + size;
	rest->iov_len -= size;
	return size;
}

json_t *kw_json_read(const char *text, size_t length, size_t flags, json_error_t *error)
{
	is_reading = true;
	json_t *value = json_load_callback(feed_reader, &(struct iovec){(char *)text, length},
					   flags, error);

	is_reading = false;
	if (!holds_rescue)
		return value;
	json_decref(value);
	holds_rescue = false;
	pthread_mutex_unlock(&rescue_lock);
	if (error) {
		snprintf(error->text, sizeof(error->text), "there is no memory for it");
		/* Where json_error_code() looks. */
		error->text[JSON_ERROR_TEXT_LENGTH - 1] = json_error_out_of_memory;
	}
	return NULL;
}

char *kw_json_write(const json_t *value, size_t flags)
{
	bool had_failed = kw_json_ran_out();
	char *text = json_dumps(value, flags);

	if (has_failed) {
		free(text);
		return NULL;
	}
	has_failed = had_failed;
	return text;
}

/* The descriptors that a successor shares with its predecessor, by name. */
#include "handover/steps.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char **names; /* By descriptor. */
static size_t capacity;
/* In a successor: what is still to be claimed. */
static json_t *unclaimed;
static struct kw_parcel *inheritance;

/* A name may hold a path, but JSON takes only UTF-8. So what is not ASCII becomes %XX. */
__attribute__((format(printf, 1, 0))) static char *make_name(const char *format, va_list values)
{
	char *raw;

	if (vasprintf(&raw, format, values) < 0)
		return NULL;

	char *name = calloc(strlen(raw) + 1, 3);
	char *end = name;

	for (const char *at = raw; name && *at; at++) {
		if (*at == '%' || *at & 0x80)
			end += sprintf(end, "%%%02X", (unsigned char)*at);
		else
			*end++ = *at;
	}
	free(raw);
	return name;
}

static bool make_room_for(size_t fd)
{
	if (fd < capacity)
		return true;

	size_t larger_capacity = 2 * fd + 1;
	char **larger = reallocarray(names, larger_capacity, sizeof(*names));

	if (!larger)
		return false;
	memset(larger + capacity, 0, (larger_capacity - capacity) * sizeof(*names));
	names = larger;
	capacity = larger_capacity;
	return true;
}

int kw_handover_keep(int fd, const char *format, ...)
{
	va_list values;

	va_start(values, format);
	char *name = make_name(format, values);

	va_end(values);
	pthread_mutex_lock(&lock);

	bool is_kept = name && make_room_for(fd);

	if (is_kept) {
		free(names[fd]);
		names[fd] = name;
	} else {
		free(name);
	}
	pthread_mutex_unlock(&lock);
	return is_kept ? 0 : -ENOMEM;
}

void kw_handover_close(int fd)
{
	pthread_mutex_lock(&lock);
	if ((size_t)fd < capacity) {
		free(names[fd]);
		names[fd] = NULL;
	}
	pthread_mutex_unlock(&lock);
	close(fd);
}

int kw_handover_claim(const char *format, ...)
{
	va_list values;
	int fd = -1;

	va_start(values, format);
	char *name = make_name(format, values);

	va_end(values);
	pthread_mutex_lock(&lock);
	if (name && unclaimed)
		fd = kw_parcel_take_descriptor(inheritance, json_object_get(unclaimed, name));
	if (fd >= 0)
		json_object_del(unclaimed, name);
	pthread_mutex_unlock(&lock);
	free(name);
	return fd;
}

static int offer_one(json_t *references, struct kw_parcel *parcel, int fd, struct kw_error *err)
{
	if (json_object_get(references, names[fd]))
		return kw_fail(err, -EBUSY,
			       "%s is still being removed; try again when that is over", names[fd]);
	if (json_object_set_new(references, names[fd], kw_parcel_put_descriptor(parcel, fd)) != 0)
		return kw_fail(err, -ENOMEM, "no memory to offer %s", names[fd]);
	return 0;
}

json_t *kw_handover_offer_descriptors(struct kw_parcel *parcel, struct kw_error *err)
{
	json_t *references = json_object();
	int status = references ? 0 : kw_fail(err, -ENOMEM, "no memory to offer the descriptors");

	pthread_mutex_lock(&lock);
	for (size_t fd = 0; status == 0 && fd < capacity; fd++) {
		if (names[fd])
			status = offer_one(references, parcel, (int)fd, err);
	}
	pthread_mutex_unlock(&lock);
	if (status == 0)
		return references;
	json_decref(references);
	return NULL;
}

void kw_handover_inherit_descriptors(json_t *references, struct kw_parcel *parcel)
{
	pthread_mutex_lock(&lock);
	unclaimed = references;
	inheritance = parcel;
	pthread_mutex_unlock(&lock);
}

int kw_handover_settle_descriptors(struct kw_error *err)
{
	pthread_mutex_lock(&lock);

	const char *name = json_object_iter_key(json_object_iter(unclaimed));

	if (name)
		kw_error_set(err, -EBUSY,
			     "%s was offered, but nothing here takes it; it is still being "
			     "removed, or the new command line lacks an option of the old",
			     name);
	unclaimed = NULL;
	inheritance = NULL;
	pthread_mutex_unlock(&lock);
	return name ? -1 : 0;
}

/* Ceph's client settings: the user's, our defaults, and those that nobody may change. */
#include "rbd.h"

#include <stdlib.h>
#include <string.h>

#define MAX_IMAGE_OPTIONS 512

struct setting {
	const char *name;
	const char *value;
};

static const struct setting forced[] = {
	/* Another gateway would not see what a cache holds, and FUA would mean nothing. */
	{"rbd_cache", "false"},
	{"rbd_persistent_cache_mode", "disabled"},
	/* A reactor only queues the request. */
	{"rbd_non_blocking_aio", "true"},
	/* A write that has timed out must not be sent from a buffer that has been reused. */
	{"rbd_disable_zero_copy_writes", "true"},
	/* These would hold a write back before its time-out starts. Hosts' queues are the bound. */
	{"rbd_io_scheduler", "none"},
	{"objecter_inflight_ops", "0"},
	{"objecter_inflight_op_bytes", "0"},
	{0},
};

/*
 * Ceph would wait for ever, and then send a write that its host has long since repeated elsewhere.
 * 15 s is less than Linux's I/O time-out, and than our host's hold on the writes of a lost path.
 */
static const struct {
	const char *name;
	double ceph_default;
} timeouts[] = {
	{"rados_osd_op_timeout", 0},
	{"rados_mon_op_timeout", 0},
	{"client_mount_timeout", 300},
	{0},
};

#define TIMEOUT_SECONDS "15"

static int set(rados_t rados, const char *name, const char *value, struct keelway_error *err)
{
	int result = rados_conf_set(rados, name, value);

	if (result == -ENOENT)
		return keelway_fail(err, -EINVAL, "Ceph has no option '%.100s'", name);
	/* The value may be a secret. */
	if (result < 0)
		return keelway_fail(err, -EINVAL, "Ceph refuses the value of option '%.100s'",
				    name);
	return 0;
}

int settings_apply(rados_t rados, json_t *options, struct keelway_error *err)
{
	const char *name;
	json_t *value;

	for (size_t i = 0; timeouts[i].name; i++) {
		char seconds[64];

		if (rados_conf_get(rados, timeouts[i].name, seconds, sizeof(seconds)) == 0 &&
		    strtod(seconds, NULL) == timeouts[i].ceph_default &&
		    set(rados, timeouts[i].name, TIMEOUT_SECONDS, err) < 0)
			return -1;
	}
	json_object_foreach(options, name, value) {
		if (set(rados, name, json_string_value(value), err) < 0)
			return -1;
	}
	for (const struct setting *setting = forced; setting->name; setting++) {
		if (set(rados, setting->name, setting->value, err) < 0)
			return -1;
	}
	return 0;
}

bool settings_wait_for_ever(rados_t rados)
{
	char seconds[64];

	return rados_conf_get(rados, "rados_osd_op_timeout", seconds, sizeof(seconds)) == 0 &&
	       strtod(seconds, NULL) == 0;
}

static int check_option(const rbd_config_option_t *option, struct keelway_error *err)
{
	const char *level = option->source == RBD_CONFIG_SOURCE_POOL ? "pool" : "image";

	if (option->source == RBD_CONFIG_SOURCE_CONFIG)
		return 0;
	for (const struct setting *setting = forced; setting->name; setting++) {
		if (strcmp(option->name, setting->name) == 0 &&
		    strcmp(option->value, setting->value) != 0)
			return keelway_fail(err, -EINVAL,
					    "the %s sets %s to '%.100s', and a gateway needs '%s'; "
					    "undo that with `rbd config %s remove`",
					    level, setting->name, option->value, setting->value,
					    level);
	}
	return 0;
}

int settings_check_image(rbd_image_t image, struct keelway_error *err)
{
	rbd_config_option_t options[MAX_IMAGE_OPTIONS];
	int count = MAX_IMAGE_OPTIONS;
	int result = rbd_config_image_list(image, options, &count);

	if (result < 0)
		return keelway_fail(err, result, "cannot read the image's settings: %s",
				    strerror(-result));
	result = 0;
	for (int i = 0; i < count && result == 0; i++)
		result = check_option(&options[i], err);
	rbd_config_image_list_cleanup(options, count);
	return result;
}

static bool is_secret(const char *name)
{
	return strcasestr(name, "secret") || strcasestr(name, "password") ||
	       strcasestr(name, "token") ||
	       (strcasestr(name, "key") && !strstr(name, "keyring") && !strstr(name, "keyfile"));
}

json_t *settings_without_secrets(json_t *options)
{
	json_t *shown = options ? json_object() : NULL;
	const char *name;
	json_t *value;

	json_object_foreach(options, name, value) {
		json_object_set_new(
			shown, name,
			json_string(is_secret(name) ? "(hidden)" : json_string_value(value)));
	}
	return shown;
}

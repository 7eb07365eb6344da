#include "runtime.h"

#include "bdev/bdev.h"
#include "config/config.h"
#include "plugin/plugin.h"

#include <bsd/string.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#define NAME_LIST_SIZE 256

/* Jobs with create_serialize=0 start side by side. */
static pthread_mutex_t runtime_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
	bool attempted;
	bool reactors_running;
	bool rpc_listening;
	struct kw_error failure; /* Every job gets the first one's answer. */
	char config[PATH_MAX];
} runtime;

static int enable_log_flags(const char *list, struct kw_error *err)
{
	char names[NAME_LIST_SIZE];
	char *rest = names;

	/* Keep fio's report free of routine notices. */
	kw_log_set_level(KW_LOG_STDERR, list ? KW_LOG_DEBUG : KW_LOG_WARNING);
	if (!list)
		return 0;
	if (strlcpy(names, list, sizeof(names)) >= sizeof(names))
		return kw_fail(err, -EINVAL, "log_flags is too long; use log_flags=all");
	for (const char *name; (name = strsep(&rest, ","));) {
		if (!kw_log_flag_set(name, true))
			return kw_fail(
				err, -EINVAL,
				"log_flags: there is no component '%s'; use 'all', or a name "
				"that `rpc.py log_get_flags` lists",
				name);
	}
	return 0;
}

static int load_plugins(const char *list, struct kw_error *err)
{
	char *names = strdup(list);
	char *rest = names;
	int status = names ? 0 : kw_fail(err, -ENOMEM, "out of memory");

	for (const char *name; status == 0 && (name = strsep(&rest, ","));)
		status = kw_plugin_load(name, err);
	free(names);
	return status;
}

static int start(const struct kw_fio_settings *settings, struct kw_error *err)
{
	const struct kw_reactor_options no_pinned_reactors = {0};
	const struct kw_config_options options = {.bdevs_only = true};

	if (enable_log_flags(settings->log_flags, err) < 0)
		return -1;
	if (kw_reactors_start(&no_pinned_reactors, err) < 0)
		return -1;
	runtime.reactors_running = true;
	/* For runs that are interrupted while no job is active. */
	if (atexit(kw_fio_stop) != 0)
		return kw_fail(err, -ENOMEM, "out of memory");

	if (settings->plugins && load_plugins(settings->plugins, err) < 0)
		return -1;
	if (settings->rpc_address) {
		if (kw_rpc_listen(settings->rpc_address, err) < 0) {
			kw_error_prefix(err, "spdk_rpc_listen_addr");
			return -1;
		}
		runtime.rpc_listening = true;
	}
	if (kw_config_load(settings->config, &options, err) < 0)
		return -1;
	return runtime.rpc_listening ? kw_rpc_serve(err) : 0;
}

static int start_once(const struct kw_fio_settings *settings, struct kw_error *err)
{
	if (!runtime.attempted) {
		if (!settings->config)
			return kw_fail(
				err, -EINVAL,
				"no configuration is given; set spdk_json_conf= or spdk_conf= "
				"to the JSON or INI file that defines the bdevs");
		runtime.attempted = true;
		strlcpy(runtime.config, settings->config, sizeof(runtime.config));
		if (start(settings, err) < 0)
			runtime.failure = *err;
	}
	if (runtime.failure.code) {
		*err = runtime.failure;
		return -1;
	}
	if (settings->config && strcmp(settings->config, runtime.config) != 0)
		return kw_fail(err, -EINVAL,
			       "cannot load '%s', because an earlier job loaded '%s' and all jobs "
			       "share one configuration; define every bdev in one file",
			       settings->config, runtime.config);
	return 0;
}

int kw_fio_start(const struct kw_fio_settings *settings, struct kw_error *err)
{
	pthread_mutex_lock(&runtime_lock);
	int result = start_once(settings, err);
	pthread_mutex_unlock(&runtime_lock);
	return result;
}

static void stop(void)
{
	bool drained = !runtime.rpc_listening || kw_rpc_stop();

	kw_control_lock();
	drained &= kw_bdev_shutdown();
	kw_control_unlock();

	/* I/O that never came back, or a call that is still running, refers to the reactors. */
	if (drained)
		kw_reactors_stop();
	runtime.reactors_running = false;
	if (!runtime.failure.code)
		kw_error_set(&runtime.failure, -ESHUTDOWN, "fio is exiting");
}

void kw_fio_stop(void)
{
	pthread_mutex_lock(&runtime_lock);
	if (runtime.reactors_running)
		stop();
	pthread_mutex_unlock(&runtime_lock);
}

unsigned int kw_fio_each_bdev(void (*visit)(void *context, const char *name), void *context)
{
	unsigned int count = 0;

	kw_control_lock();
	for (struct kw_bdev *bdev = kw_bdev_next(NULL); bdev; bdev = kw_bdev_next(bdev)) {
		if (kw_bdev_is_claimed(bdev))
			continue;
		visit(context, kw_bdev_info(bdev)->name);
		count++;
	}
	kw_control_unlock();
	return count;
}

static void append_name(void *context, const char *name)
{
	char *list = context;

	if (list[0])
		strlcat(list, ", ", NAME_LIST_SIZE);
	if (strlcat(list, name, NAME_LIST_SIZE) >= NAME_LIST_SIZE)
		memset(list + NAME_LIST_SIZE - sizeof("..."), '.', strlen("..."));
}

static void ignore_event(void *context, enum kw_bdev_event event)
{
}

int kw_fio_describe(const char *name, struct kw_fio_shape *shape, struct kw_error *err)
{
	const struct kw_bdev_user user = {.notify = ignore_event};
	char names[NAME_LIST_SIZE] = "";

	kw_control_lock();
	struct kw_bdev_handle *handle = kw_bdev_open(name, &user, err);
	if (handle) {
		const struct kw_bdev_info *info = kw_bdev_handle_info(handle);

		*shape = (struct kw_fio_shape){
			.size_bytes = info->block_count * info->block_size,
			.block_size = info->block_size,
			.read_only = info->read_only,
			.can_trim = info->can_unmap,
		};
		kw_bdev_close(handle);
	}
	kw_control_unlock();

	if (handle)
		return 0;
	if (err->code != -ENODEV)
		return -1;
	if (kw_fio_each_bdev(append_name, names) == 0)
		return kw_fail(err, -ENODEV, "filename=%s: the configuration defines no bdev",
			       name);
	return kw_fail(err, -ENODEV, "filename=%s: there is no such bdev; choose from %s", name,
		       names);
}

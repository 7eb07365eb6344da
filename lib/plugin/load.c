/* Finds plugins, starts them and stops them. Everything here runs under the control lock. */
#include "handover/handover.h"
#include "plugin/internal.h"
#include "plugin/plugin.h"

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PART_NAME "plugins"

struct plugin {
	const struct keelway_module *module;
	struct kw_plugin_methods *methods;
	struct plugin *next;
	json_t *source; /* What a successor should load. NULL if that cannot be said. */
};

static struct plugin *plugins; /* Newest first. */
/* Where libkeelway is. Found at once, as the path may be relative to the working directory. */
static char library_directory[PATH_MAX];

/* Finding */

static bool is_bare(const char *name)
{
	return !strchr(name, '/') && fnmatch("*.so", name, 0) != 0;
}

static int locate(const char *name, char path[PATH_MAX], struct kw_error *err)
{
	int length;

	if (!is_bare(name)) {
		/* Without a slash, dlopen() would search, and might not open the file we read. */
		length = snprintf(path, PATH_MAX, "%s%s", strchr(name, '/') ? "" : "./", name);
	} else if (snprintf(path, PATH_MAX, "%s/../meson-info", library_directory) < PATH_MAX &&
		   access(path, F_OK) == 0) {
		length = snprintf(path, PATH_MAX, "%s/../plugins/%s/%s.so", library_directory, name,
				  name);
	} else {
		length = snprintf(path, PATH_MAX, "%s/keelway/%s.so", library_directory, name);
	}
	return length < PATH_MAX ? 0 : kw_fail(err, -ENAMETOOLONG, "the path is too long");
}

/* Starting */

static const struct keelway_module *open_module(const char *path, struct kw_error *err)
{
	if (kw_plugin_check_file(path, err) != 0)
		return NULL;

	/* Never closed: its constructors may have left threads or handlers behind. */
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	const struct keelway_module *const *module =
		library ? dlsym(library, "keelway_module") : NULL;

	if (!module)
		kw_error_set(err, -ENOEXEC, "%s", dlerror());
	else if (!(*module)->name)
		kw_error_set(err, -EINVAL, "its module has no name");
	else
		return *module;
	return NULL;
}

static int start(const struct keelway_module *module, struct kw_error *err)
{
	struct kw_plugin_methods *methods = kw_plugin_methods_create(module->methods, err);

	if (!methods)
		return -1;

	struct plugin *plugin = malloc(sizeof(*plugin));

	kw_error_set(err, -ENOMEM, "it could not start");
	if (!plugin || kw_workers_start(err) != 0 ||
	    (module->start && module->start(kw_public_error(err)) != 0)) {
		kw_plugin_methods_destroy(methods);
		free(plugin);
		return -1;
	}
	kw_plugin_methods_register(methods);
	*plugin = (struct plugin){module, methods, plugins};
	plugins = plugin;
	return 0;
}

/* A bare name stays one, so that a successor takes the plugin of its own release. */
static json_t *name_source(const char *name)
{
	char directory[PATH_MAX];

	if (is_bare(name) || name[0] == '/')
		return json_string(name);
	return getcwd(directory, sizeof(directory)) ? json_sprintf("%s/%s", directory, name) : NULL;
}

static int load(const char *name, struct kw_error *err)
{
	char path[PATH_MAX];
	const struct keelway_module *module =
		locate(name, path, err) == 0 ? open_module(path, err) : NULL;

	if (!module)
		return -1;
	for (const struct plugin *other = plugins; other; other = other->next) {
		if (other->module == module)
			return 0;
		if (strcmp(other->module->name, module->name) == 0)
			return kw_fail(err, -EEXIST,
				       "another file has loaded a module named '%s'; load only one",
				       module->name);
	}
	if (start(module, err) != 0)
		return -1;
	plugins->source = name_source(name);
	kw_log(KW_LOG_NOTICE, "Loaded the plugin '%s' from %s", module->name, path);
	return 0;
}

int kw_plugin_load(const char *name, struct kw_error *err)
{
	kw_control_lock();
	int status = load(name, err);

	kw_control_unlock();
	if (status != 0)
		kw_error_prefix(err, "Cannot load the plugin '%.300s'", name);
	return status;
}

/* SPDK has rbd built in, so its commands and files name no plugin. */
static int supply_method(const char *name, struct kw_error *err)
{
	if (fnmatch("@(bdev_rbd_*|*_rbd_bdev)", name, FNM_EXTMATCH) != 0 || load("rbd", err) == 0)
		return 0;
	return kw_fail(err, KW_RPC_METHOD_NOT_FOUND,
		       "Method not found: %.100s needs the rbd plugin, which is built if Ceph's "
		       "librbd is installed: %s",
		       name, err->message);
}

/* Live upgrade */

static json_t *offer(struct kw_error *err)
{
	json_t *list = plugins ? json_array() : json_null();

	for (const struct plugin *plugin = plugins; plugin; plugin = plugin->next) {
		json_t *each = json_pack("{ss sO*}", "module", plugin->module->name, "source",
					 plugin->source);

		if (json_array_insert_new(list, 0, each) != 0) {
			json_decref(list);
			return NULL;
		}
		kw_handover_remark("The plugin '%s' starts afresh, from its recorded calls",
				   plugin->module->name);
	}
	return list;
}

static bool is_loaded(const char *module_name)
{
	const struct plugin *plugin = plugins;

	while (plugin && strcmp(plugin->module->name, module_name) != 0)
		plugin = plugin->next;
	return plugin;
}

int kw_plugins_inherit(struct kw_error *err)
{
	json_t *each;
	size_t index;

	json_array_foreach(kw_handover_offered(PART_NAME), index, each) {
		const char *module_name = json_string_value(json_object_get(each, "module"));
		const char *source = json_string_value(json_object_get(each, "source"));

		if (module_name && source && !is_loaded(module_name) &&
		    kw_plugin_load(source, err) != 0)
			return -1;
	}
	return 0;
}

static struct kw_handover_part plugins_part = {
	.name = PART_NAME,
	.rank = KW_RANK_BDEVS,
	.offer = offer,
	.let_go = kw_plugin_bdevs_let_go,
};

KW_HANDOVER_REGISTER(plugins_part)

/* Stopping */

static void stop_all(void)
{
	for (const struct plugin *plugin = plugins; plugin; plugin = plugin->next) {
		if (plugin->module->stop)
			plugin->module->stop();
	}
}

static bool all_have_stopped(void)
{
	for (const struct plugin *plugin = plugins; plugin; plugin = plugin->next) {
		if (plugin->module->has_stopped && !plugin->module->has_stopped())
			return false;
	}
	return true;
}

__attribute__((constructor)) static void prepare(void)
{
	static struct kw_bdev_module shutdown = {.stop = stop_all, .has_stopped = all_have_stopped};
	Dl_info library;

	if (dladdr(&plugins, &library) && realpath(library.dli_fname, library_directory))
		dirname(library_directory);
	kw_bdev_module_register(&shutdown);
	kw_rpc_set_supplier(supply_method);
}

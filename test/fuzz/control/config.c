/* Takes a configuration file as far as its checked calls. */
#include "config/ini.h"
#include "config/plan.h"
#include "control.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define NAME "input"
#define MOST_LUNS 16
#define REFUSED_LUNS 65537

/* nvmetcli's files name disks, and the reader looks at them. It finds these, not the machine's. */

static bool is_reading;

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved. */
int stat(const char *restrict path, struct stat *restrict status)
{
	if (!is_reading)
		return fstatat(AT_FDCWD, path, status, 0);
	*status = (struct stat){.st_mode = strstr(path, "/dev/") ? S_IFBLK : S_IFREG};
	return 0;
}

int statfs(const char *path, struct statfs *status)
{
	*status = (struct statfs){.f_type = strstr(path, "zfs") ? 0x2fc12fc1 : 0, .f_bsize = 8192};
	return 0;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* One line may ask for 65,536 calls, which would take the time of as many inputs. */
static bool asks_for_many_luns(const struct kw_source *source)
{
	struct kw_error err;
	struct kw_ini ini;
	bool does = false;

	kw_ini_parse(source, &ini, &err);
	for (const struct kw_ini_entry *entry = ini.entries; ini.count-- > 0; entry++) {
		const char *text = entry->value_count > 0 ? entry->values[0].text : "";
		uint64_t count = strtoull(text, NULL, strncasecmp(text, "0x", 2) ? 10 : 16);

		does |= strcasecmp(entry->key.text, "NumberOfLuns") == 0 && count > MOST_LUNS &&
			count < REFUSED_LUNS;
	}
	free(ini.entries);
	free(ini.words);
	return does;
}

static int read_source(struct kw_source *source, const uint8_t *data, size_t size,
		       struct kw_error *err)
{
	static char path[64];
	static int fd = -1;

	if (fd < 0) {
		fd = memfd_create(NAME, MFD_CLOEXEC);
		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	}
	fuzz_require(pwrite(fd, data, size, 0) == (ssize_t)size && ftruncate(fd, (off_t)size) == 0);

	int status = kw_source_read(source, path, err);

	source->path = NAME;
	return status;
}

/* A refusal names a line that the file has, and is not taken for a want of memory. */
static void require_place(const struct kw_error *err, unsigned int line_count)
{
	static const char prefix[] = NAME ": line ";

	require_explanation(err);
	require_success(err->code != -ENOMEM, err);
	require_success(strncmp(err->message, prefix, strlen(prefix)) == 0, err);

	unsigned long line = strtoul(err->message + strlen(prefix), NULL, 10);

	require_success(line >= 1 && line <= line_count, err);
}

/* As the list of one subsystem in SPDK's format. */
static json_t *as_document(json_t *calls)
{
	json_t *list = json_array();
	json_t *call;
	size_t index;

	json_array_foreach(calls, index, call)
		json_array_append_new(list, json_pack("{sO sO*}", "method",
						      json_object_get(call, "method"), "params",
						      json_object_get(call, "params")));
	return json_pack("{s[{ss so}]}", "subsystems", "subsystem", "bdev", "config", list);
}

static void require_same_when_printed(json_t *calls)
{
	struct kw_error err;
	json_t *document = as_document(calls);
	json_t *again = json_array();
	struct kw_source source = {.path = NAME, .text = kw_json_dump(document, JSON_COMPACT)};

	source.length = strlen(source.text);
	require_success(kw_config_translate(&source, again, &err) == 0, &err);

	json_t *second = as_document(again);

	require_equal(document, second);
	json_decref(second);
	json_decref(again);
	json_decref(document);
	free(source.text);
}

/* The loader edits some calls after it has checked them. */
static void require_valid(json_t *calls)
{
	struct kw_error err;
	json_t *call;
	size_t index;

	json_array_foreach(calls, index, call) {
		const struct kw_rpc_method *method = kw_rpc_find(kw_call_text(call, "method"));

		if (method)
			require_success(
				kw_rpc_check(method, json_object_get(call, "params"), &err) == 0,
				&err);
	}
}

static int plan(struct kw_config_plan *made, json_t *calls, struct kw_error *err)
{
	int status = kw_config_plan_make(made, NAME, calls, err);

	if (status == 0) {
		require_valid(made->startup_calls);
		require_valid(made->runtime_calls);
	}
	kw_config_plan_free(made);
	return status;
}

void check_restoring(json_t *calls)
{
	struct kw_error err = {0};

	if (plan(&(struct kw_config_plan){.restores = true}, calls, &err) != 0)
		require_explanation(&err);
}

static void check_source(const struct kw_source *source)
{
	/* One for each way of loading, and no byte of the input spent on it. */
	const struct kw_config_options options = {
		.ignore_errors = source->length % 2 == 0,
		.bdevs_only = source->length % 5 == 0,
	};
	unsigned int line_count = kw_source_line(source, source->length);
	struct kw_error err = {0};
	json_t *calls = json_array();

	is_reading = true;
	int status = kw_config_translate(source, calls, &err);

	is_reading = false;
	if (status == 0) {
		require_same_when_printed(calls);
		status = plan(&(struct kw_config_plan){.options = options}, calls, &err);
		require_success(status == 0 || !options.ignore_errors, &err);
	}
	if (status != 0)
		require_place(&err, line_count);
	json_decref(calls);
}

void check_config(const uint8_t *data, size_t size)
{
	struct kw_error err = {0};
	struct kw_source source;

	if (read_source(&source, data, size, &err) != 0)
		require_explanation(&err);
	else if (!asks_for_many_luns(&source))
		check_source(&source);
	free(source.text);
}

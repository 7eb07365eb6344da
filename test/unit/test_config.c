/* The record, the host's view of a target's file, and both parsers on damaged files. */
#include "config/json_text.h"
#include "config/plan.h"
#include "config/record.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#define DAMAGE_ROUNDS 5000

static const char json_sample[] =
	"// A comment\n"
	"{\"subsystems\": [{\"config\": [[{\"method\": \"probe\"}],\n"
	" {\"params\": {\"a\": [\"]\\\"\", 18446744073709551615]}, /* } */ \"method\": \"b\"}],\n"
	" \"subsystem\": \"bdev\"}, {\"subsystem\": \"scsi\", \"config\": null}]}\n";

static const char ini_sample[] =
	"# A comment\n"
	"[Nvme]\nTransportID \"trtype:TCP traddr:::1\" N prchk:guard\nHostNQN h\n"
	"[Malloc]\nNumberOfLuns 2\nLunSizeInMB 3\n"
	"[Null]\nDev 'a b' \\\n 1 512\n[RAID1]\nName r\n"
	"[Subsystem1]\nNQN n\nAllowAnyHost y\nNamespace a 1\nListen TCP [::1]:4420\n";

static unsigned probes;

static json_t *count_probe(const struct kw_args *args, struct kw_error *err)
{
	probes++;
	return json_true();
}

static const struct kw_rpc_method probe_methods[] = {
	{.name = "probe", .handler = count_probe},
	{.name = "nvmf_probe", .aliases = "old_probe", .handler = count_probe},
};

KW_RPC_REGISTER(probe_methods)

static void assert_json(json_t *value, const char *expected)
{
	char *text = json_dumps(value, JSON_COMPACT | JSON_SORT_KEYS);

	assert_non_null(text);
	for (char *quote = text; (quote = strchr(quote, '"'));)
		*quote = '\'';
	assert_string_equal(text, expected);
	free(text);
}

static void assert_saved(enum kw_record_section section, const char *expected)
{
	json_t *calls = json_array();

	assert_int_equal(kw_record_save(section, false, calls), 0);
	assert_json(calls, expected);
	json_decref(calls);
}

static void record_keeps_order_through_changes(void **state)
{
	struct kw_error err;
	struct kw_record *a = kw_record_add(KW_RECORD_BDEV, "a", json_pack("{s:i}", "n", 1), &err);
	struct kw_record *b = kw_record_add(KW_RECORD_BDEV, "b", json_object(), &err);
	struct kw_record *c = kw_record_add(KW_RECORD_BDEV, "c", json_object(), &err);

	assert_null(kw_record_add(KW_RECORD_BDEV, "d", NULL, &err));
	assert_int_equal(kw_record_set(a, "n", json_integer(2), &err), 0);
	assert_int_equal(kw_record_set(a, "n", NULL, &err), -1);
	kw_record_drop(b);
	kw_record_drop(NULL);
	assert_saved(KW_RECORD_BDEV,
		     "[{'method':'a','params':{'n':2}},{'method':'c','params':{}}]");
	assert_saved(KW_RECORD_NVMF, "[]");
	kw_record_drop(a);
	kw_record_drop(c);
	assert_saved(KW_RECORD_BDEV, "[]");
}

static int load_for_host(const char *text, struct kw_error *err)
{
	const struct kw_config_options options = {.bdevs_only = true};
	int fd = memfd_create("config", 0);
	char path[32];

	assert_int_equal(write(fd, text, strlen(text)), strlen(text));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	int status = kw_config_load(path, &options, err);

	close(fd);
	return status;
}

static void a_host_skips_front_ends_and_nothing_else(void **state)
{
	static const char mixed[] =
		"{\"subsystems\": ["
		"{\"subsystem\": \"bdev\", \"config\": [{\"method\": \"old_probe\"},"
		" {\"method\": \"nbd_start_disk\"}]},"
		"{\"subsystem\": \"vhost_blk\", \"config\": [{\"method\": \"unheard_of\"}]},"
		"{\"subsystem\": \"nvmf\", \"config\": [{\"method\": \"probe\"},"
		" {\"method\": \"nvmf_probe\", \"params\": {\"unheard_of\": 1}}]}]}";
	struct kw_error err;

	assert_int_equal(load_for_host(mixed, &err), 0);
	assert_int_equal(probes, 1);
	assert_int_equal(load_for_host("[PortalGroup1]\nPortal a b\n[Transport]\nType FC\n", &err),
			 0);
	assert_int_equal(load_for_host("[Pmem]\nBlk a b\n", &err), -1);
	assert_non_null(strstr(err.message, "line 1: bdev_pmem_create: Method not found"));
}

static void ini_values_become_parameters(void **state)
{
	const struct kw_source source = {"f", (char *)ini_sample, strlen(ini_sample)};
	json_t *calls = json_array();
	struct kw_error err;

	assert_int_equal(kw_ini_translate(&source, calls, &err), 0);
	assert_json(json_object_get(json_array_get(calls, 0), "params"),
		    "{'hostnqn':'h','name':'N','prchk_guard':true,'prchk_reftag':false,"
		    "'traddr':'::1','trtype':'TCP'}");
	assert_json(json_object_get(json_array_get(calls, json_array_size(calls) - 1), "params"),
		    "{'listen_address':{'adrfam':'IPv6','traddr':'::1','trsvcid':'4420',"
		    "'trtype':'TCP'},'nqn':'n'}");
	json_decref(calls);
}

/* Allocated to the byte, so that a sanitizer sees any read past the end. */
static char *damaged_copy(const char *sample, unsigned *seed)
{
	static const char noise[] = "{}[],:\"'\\/*#;= \n0a\xe2\x80\x9c";
	size_t length = strlen(sample);

	if (rand_r(seed) % 4 == 0)
		length = 1 + rand_r(seed) % length;
	char *text = strndup(sample, length);

	assert_non_null(text);
	for (int edits = rand_r(seed) % 3; edits > 0; edits--)
		text[rand_r(seed) % length] = noise[rand_r(seed) % strlen(noise)];
	return text;
}

static void check_damage(const char *sample,
			 int (*translate)(const struct kw_source *, json_t *, struct kw_error *))
{
	unsigned seed = 1;
	unsigned refused = 0;

	for (int round = 0; round < DAMAGE_ROUNDS; round++) {
		char *text = damaged_copy(sample, &seed);
		const struct kw_source source = {"f", text, strlen(text)};
		json_t *calls = json_array();
		struct kw_error err;

		if (translate(&source, calls, &err) != 0) {
			refused++;
			assert_memory_equal(err.message, "f: line ", strlen("f: line "));
			assert_in_range(strtoul(err.message + strlen("f: line "), NULL, 10), 1,
					kw_source_line(&source, source.length));
		}
		json_decref(calls);
		free(text);
	}
	assert_in_range(refused, 1, DAMAGE_ROUNDS - 1);
}

static void damage_is_refused_with_its_line(void **state)
{
	kw_log_set_level(KW_LOG_STDERR, KW_LOG_ERROR);
	check_damage(json_sample, kw_json_translate);
	check_damage(ini_sample, kw_ini_translate);
}

static json_malloc_t allocate;
static size_t allocations;
static size_t failing_allocation;

static void *allocate_or_fail(size_t size)
{
	return allocate(++allocations == failing_allocation ? SIZE_MAX / 2 : size);
}

/* NULL if it is refused. */
static json_t *translate_failing(const struct kw_source *source, size_t nth)
{
	json_t *calls = json_array();
	struct kw_error err;

	allocations = 0;
	failing_allocation = nth;

	int status = kw_config_translate(source, calls, &err);

	failing_allocation = 0;
	if (status == 0)
		return calls;
	assert_int_equal(err.code, -ENOMEM);
	json_decref(calls);
	return NULL;
}

static void check_whole_or_refused(const struct kw_source *source, size_t first_failing)
{
	json_t *whole = translate_failing(source, 0);
	size_t count = allocations;

	assert_non_null(whole);
	assert_true(first_failing < count);
	for (size_t nth = first_failing; nth <= count; nth++) {
		json_t *calls = translate_failing(source, nth);

		assert_true(!calls || json_equal(calls, whole));
		json_decref(calls);
	}
	json_decref(whole);
}

static void a_translation_is_whole_or_refused(void **state)
{
	static char nvmet_sample[] =
		"{\"subsystems\": [{\"nqn\": \"n\", \"attr\": {\"cntlid_min\": 9}}]}";
	struct kw_source nvmet = {"nvmet", nvmet_sample, strlen(nvmet_sample)};
	struct kw_source ini = {"ini", (char *)ini_sample, strlen(ini_sample)};
	struct kw_error err;
	json_free_t release;
	char *plain;

	json_get_alloc_funcs(&allocate, &release);
	json_set_alloc_funcs(allocate_or_fail, release);
	/* The reader's own allocations are left alone: none of them may be that large. */
	json_decref(kw_json_parse_source(&nvmet, &plain, &err));
	free(plain);
	check_whole_or_refused(&nvmet, allocations + 1);
	check_whole_or_refused(&ini, 1);
	json_set_alloc_funcs(allocate, release);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(record_keeps_order_through_changes),
		cmocka_unit_test(a_host_skips_front_ends_and_nothing_else),
		cmocka_unit_test(ini_values_become_parameters),
		cmocka_unit_test(damage_is_refused_with_its_line),
		cmocka_unit_test(a_translation_is_whole_or_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

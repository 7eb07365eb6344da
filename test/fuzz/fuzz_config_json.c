/*
 * An input is a configuration file in SPDK's JSON, and a reservation file too. With a "journal"
 * beside "subsystems", it is also a state file. In that list, null is the right header, a string is
 * raw text with ~ for a zero byte, and anything else is a line with the right checksum. A
 * "next_journal" is one that a crash has left under its temporary name.
 */
#include "config/kept.h"
#include "config/store.h"
#include "control/control.h"
#include "reservation/file.h"

#include <inttypes.h>
#include <unistd.h>

static char directory[] = "/tmp/keelway-fuzz-XXXXXX";
static struct kw_store store;

static void remove_files(void)
{
	unlink(store.path);
	unlink(store.journal_path);
	unlink(store.new_journal_path);
}

static void remove_directory(void)
{
	rmdir(directory);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	control_prepare();
	fuzz_require(mkdtemp(directory) && atexit(remove_directory) == 0);
	snprintf(store.path, sizeof(store.path), "%s/state", directory);
	snprintf(store.journal_path, sizeof(store.journal_path), "%s/journal", directory);
	snprintf(store.new_journal_path, sizeof(store.new_journal_path), "%s/next", directory);
	return 0;
}

/* The state file */

static void write_line(FILE *out, const json_t *entry, uint32_t *checksum)
{
	char *text = kw_json_dump(entry, JSON_COMPACT | JSON_ENCODE_ANY);

	*checksum = ~kw_crc32c_update(~*checksum, text, strlen(text));
	fprintf(out, "%08" PRIx32 " %s\n", *checksum, text);
	free(text);
}

static void write_journal(const char *path, const json_t *lines, const json_t *header)
{
	uint32_t checksum = 0;
	const json_t *line;
	size_t index;

	if (!lines)
		return;

	FILE *out = fopen(path, "w");

	fuzz_require(out);
	json_array_foreach(lines, index, line) {
		for (const char *at = json_string_value(line); at && *at; at++)
			fputc(*at == '~' ? '\0' : *at, out);
		if (!json_is_string(line))
			write_line(out, json_is_null(line) ? header : line, &checksum);
	}
	fuzz_require(fclose(out) == 0);
}

static void check_things(json_t *calls)
{
	json_t *call;
	size_t index;

	json_array_foreach(calls, index, call) {
		const struct kw_call_rule *rule =
			kw_call_rule_of(json_string_value(json_object_get(call, "method")));
		json_t *params = json_object_get(call, "params");
		char *made;
		char *needed;

		fuzz_require(kw_call_thing(rule->makes[0], params, &made) == 0);
		fuzz_require(kw_call_thing(rule->needs[0], params, &needed) == 0);
		fuzz_require(!made || kw_thing_comes_from(made, made));
		kw_thing_comes_from(needed, made);
		free(needed);
		free(made);
	}
}

static void check_state(const json_t *root, const uint8_t *data, size_t size)
{
	struct kw_error err = {0};
	json_t *header =
		json_pack("{si sI sI}", KW_STATE_VERSION_KEY, KW_STATE_VERSION, "file_bytes",
			  (json_int_t)size, "file_crc32c", (json_int_t)kw_crc32c(data, size));
	FILE *out = fopen(store.path, "w");

	fuzz_require(out && fwrite(data, 1, size, out) == size && fclose(out) == 0);
	write_journal(store.journal_path, json_object_get(root, "journal"), header);
	write_journal(store.new_journal_path, json_object_get(root, "next_journal"), header);

	json_t *calls = kw_store_read(&store, &err);

	remove_files();
	if (calls) {
		check_things(calls);
		check_restoring(calls);
	} else {
		require_explanation(&err);
	}
	json_decref(calls);
	json_decref(header);
}

/* Reservations */

static void check_reservations(const char *text, size_t length)
{
	static struct kw_saved_reservation saved;
	static struct kw_saved_reservation again;
	struct kw_error err = {0};

	if (kw_reservation_decode(&saved, text, length, &err) != 0) {
		require_explanation(&err);
		return;
	}
	if (length == 0)
		return;

	char *printed = kw_reservation_encode(&saved);

	fuzz_require(printed);
	require_success(kw_reservation_decode(&again, printed, strlen(printed), &err) == 0, &err);

	char *second = kw_reservation_encode(&again);

	fuzz_require(strcmp(printed, second) == 0 && again.state.count == saved.state.count);
	for (unsigned int i = 0; i < saved.state.count; i++)
		fuzz_require(again.state.registrants[i].key == saved.state.registrants[i].key);
	free(second);
	free(printed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	json_error_t error;
	json_t *root = kw_json_parse((const char *)data, size, 0, &error);

	check_config(data, size);
	check_reservations((const char *)data, size);
	if (json_object_get(root, "journal"))
		check_state(root, data, size);
	if (json_object_get(root, "crc32c")) {
		char *sealed = seal_reservations(root);

		check_reservations(sealed, strlen(sealed));
		free(sealed);
	}
	json_decref(root);
	return 0;
}

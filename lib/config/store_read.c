/* Reads a state file and its journal, and tells a crash from damage. */
#include "config/nvmet.h"
#include "config/record.h"
#include "config/store.h"

#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECKSUM_WIDTH 9 /* With its blank. */
#define REMEDY "; restore both files from a copy, or delete the journal to lose its changes"

struct reader {
	const char *path;
	FILE *stream;
	char *line;
	size_t capacity;
	unsigned int number;
	uint32_t checksum;
};

/* A journal that does not exist reads as an empty one. */
static int open_reader(struct reader *reader, const char *path, struct kw_error *err)
{
	int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);

	*reader = (struct reader){.path = path, .stream = fd < 0 ? NULL : fdopen(fd, "r")};
	if (reader->stream || errno == ENOENT)
		return 0;
	kw_error_set(err, -errno, "cannot open %s: %s", path, kw_strerror(errno));
	if (fd >= 0)
		close(fd);
	return -1;
}

static void close_reader(struct reader *reader)
{
	if (reader->stream)
		fclose(reader->stream);
	free(reader->line);
}

static int fail_at(const struct reader *reader, const char *cause, struct kw_error *err)
{
	return kw_fail(err, -EINVAL, "%s: line %u: %s" REMEDY, reader->path, reader->number, cause);
}

/* Entries are written over zeros. One that was cut short has some left, and only zeros follow. */
static bool is_torn(const struct reader *reader, size_t length)
{
	int next;

	if (reader->line[length - 1] == '\n' && !memchr(reader->line, '\0', length))
		return false;
	do
		next = getc(reader->stream);
	while (next == '\0');
	return next == EOF && !ferror(reader->stream);
}

/* Without the blanks and zeros at its end. A line is whole if its checksum is right. */
static size_t trimmed_length(const char *line, size_t length)
{
	while (length > 0 && (line[length - 1] == '\0' || isspace((unsigned char)line[length - 1])))
		length--;
	return length;
}

/* The next line that is not blank. Negative at the end, or after an error. */
static ssize_t read_line(struct reader *reader)
{
	char *line = reader->line;
	size_t capacity = reader->capacity;
	ssize_t length;

	do {
		reader->number++;
		length = getline(&line, &capacity, reader->stream);
	} while (length > 0 && strspn(line, " \t\r\n") == (size_t)length);
	reader->line = line;
	reader->capacity = capacity;
	return length;
}

static bool has_right_checksum(struct reader *reader, size_t text_length)
{
	char expected[CHECKSUM_WIDTH + 1];

	reader->checksum =
		~kw_crc32c_update(~reader->checksum, reader->line + CHECKSUM_WIDTH, text_length);
	snprintf(expected, sizeof(expected), "%08" PRIx32 " ", reader->checksum);
	return memcmp(expected, reader->line, CHECKSUM_WIDTH) == 0;
}

/* Sets `*entry` to NULL at the end. */
static int read_entry(struct reader *reader, json_t **entry, struct kw_error *err)
{
	/* The first line is on disk before the journal has its name. */
	bool may_end = reader->number > 0;
	json_error_t error;

	*entry = NULL;
	if (!reader->stream)
		return 0;

	ssize_t length = read_line(reader);

	if (length < 0 && !feof(reader->stream))
		return fail_at(reader, kw_strerror(errno), err);
	if (length < 0)
		return may_end ? 0 : fail_at(reader, "the line is damaged", err);

	size_t used = trimmed_length(reader->line, length);

	if (used > CHECKSUM_WIDTH && has_right_checksum(reader, used - CHECKSUM_WIDTH)) {
		*entry = kw_json_parse(reader->line + CHECKSUM_WIDTH, used - CHECKSUM_WIDTH, 0,
				       &error);
		return *entry ? 0 : fail_at(reader, error.text, err);
	}
	if (!may_end || !is_torn(reader, length))
		return fail_at(reader, "the line is damaged: its checksum is wrong", err);
	if (used > 0)
		kw_log(KW_LOG_WARNING,
		       "%s: line %u is cut short, as by a crash before its call was answered, and "
		       "is left out",
		       reader->path, reader->number);
	return 0;
}

/* Gives 1 if the journal was started for this very text, and otherwise 0 or -1. */
static int read_header(struct reader *reader, const struct kw_source *source, struct kw_error *err)
{
	json_int_t version = 0;
	json_int_t bytes;
	json_int_t checksum;
	json_t *header;

	if (read_entry(reader, &header, err) != 0)
		return -1;
	if (!header)
		return 0;

	int status = json_unpack(header, "{sI sI sI}", KW_STATE_VERSION_KEY, &version, "file_bytes",
				 &bytes, "file_crc32c", &checksum);

	json_decref(header);
	if (status != 0 || version != KW_STATE_VERSION)
		return kw_fail(err, -EINVAL,
			       "%s: line 1: the journal has version %lld, and this release reads "
			       "%d; use the release that wrote it",
			       reader->path, version, KW_STATE_VERSION);
	return source->text && (size_t)bytes == source->length &&
	       checksum == kw_crc32c(source->text, source->length);
}

static int apply_entries(struct reader *reader, json_t *calls, struct kw_error *err)
{
	json_t *entry;
	int status;

	while ((status = read_entry(reader, &entry, err)) == 0 && entry) {
		json_t *place = json_pack("{si sb}", "line", reader->number, "is_journalled", true);
		bool fits = kw_edits_apply(calls, entry, place);

		json_decref(place);
		json_decref(entry);
		if (!fits)
			return fail_at(reader, "the change does not fit the state file", err);
	}
	return status;
}

/* True after a crash between the two renames: the file then has all that the old journal has. */
static bool is_half_replaced(const struct kw_store *store, const struct kw_source *source)
{
	struct kw_error unused;
	struct reader reader;
	bool fits = open_reader(&reader, store->new_journal_path, &unused) == 0 &&
		    read_header(&reader, source, &unused) == 1;

	close_reader(&reader);
	return fits;
}

/* The journal is for another text, which is harmless only if it has nothing to add. */
static int check_stale(struct kw_store *store, struct reader *reader,
		       const struct kw_source *source, struct kw_error *err)
{
	json_t *entry;

	store->is_half_replaced = is_half_replaced(store, source);
	if (store->is_half_replaced)
		return 0;
	if (read_entry(reader, &entry, err) != 0)
		return -1;
	if (!entry)
		return 0;
	json_decref(entry);
	return kw_fail(
		err, -EINVAL,
		"%s: line 2: the journal has changes to the state file as it was, but %s "
		"has been %s since; put that back, or delete the journal to lose its changes",
		reader->path, store->path, source->text ? "edited or damaged" : "removed");
}

static int apply_journal(struct kw_store *store, const struct kw_source *source, json_t *calls,
			 struct kw_error *err)
{
	struct reader reader;
	int status = open_reader(&reader, store->journal_path, err);

	if (status == 0)
		status = read_header(&reader, source, err);
	if (status == 1)
		status = apply_entries(&reader, calls, err);
	else if (status == 0)
		status = check_stale(store, &reader, source, err);
	close_reader(&reader);
	return status;
}

/* Other formats would load too, but then be overwritten with ours. */
static int check_format(const struct kw_source *source, struct kw_error *err)
{
	char *plain;
	json_t *root = kw_json_parse_source(source, &plain, err);
	int status = root ? 0 : -1;

	if (root &&
	    (!json_is_array(json_object_get(root, "subsystems")) || kw_nvmet_recognise(root)))
		status = kw_source_fail(source, 0, err,
					"this is not a saved configuration; to start a state file "
					"from another format, give that with -c");
	json_decref(root);
	free(plain);
	return status;
}

static int read_file(const struct kw_store *store, struct kw_source *source, json_t *calls,
		     struct kw_error *err)
{
	if (kw_source_read_up_to(source, store->path, KW_STORE_MAX_MIB, err) != 0 ||
	    check_format(source, err) != 0 || kw_json_translate(source, calls, err) != 0)
		return -1;
	/* The journal's positions do not count it. */
	for (size_t i = json_array_size(calls); i-- > 0;) {
		json_t *method = json_object_get(json_array_get(calls, i), "method");

		if (strcmp(json_string_value(method), KW_CLOSING_BDEV_METHOD) == 0)
			json_array_remove(calls, i);
	}
	return 0;
}

json_t *kw_store_read(struct kw_store *store, struct kw_error *err)
{
	struct kw_source source = {0};
	json_t *calls = json_array();
	int status = calls ? 0 : kw_config_no_memory(err);

	if (status == 0 && kw_store_exists(store))
		status = read_file(store, &source, calls, err);
	if (status == 0)
		status = apply_journal(store, &source, calls, err);
	free(source.text);
	if (status == 0)
		return calls;
	json_decref(calls);
	return NULL;
}

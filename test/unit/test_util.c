#include "unit.h"
#include "util/util.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

static KW_LOG_FLAG(test_flag, "unit_test");

static int real_stderr;

static void begin_capture(void)
{
	int file = memfd_create("log", 0);

	kw_log_set_timestamps(false);
	real_stderr = dup(STDERR_FILENO);
	dup2(file, STDERR_FILENO);
	close(file);
}

static const char *end_capture(void)
{
	static char text[64 * KW_KIB];
	ssize_t length = pread(STDERR_FILENO, text, sizeof(text) - 1, 0);

	dup2(real_stderr, STDERR_FILENO);
	close(real_stderr);
	text[KW_MAX(length, 0)] = '\0';
	return text;
}

static void log_escapes_control_characters(void **state)
{
	begin_capture();
	kw_log(KW_LOG_WARNING, "host %s", "a\nERROR: forged\r\033[2J\177 caf\303\251 %s");
	assert_string_equal(end_capture(),
			    "WARNING: host a\\x0aERROR: forged\\x0d\\x1b[2J\\x7f caf\303\251 %s\n");
}

static void log_cuts_a_long_message_to_one_line(void **state)
{
	char newlines[10000] = "";

	memset(newlines, '\n', sizeof(newlines) - 1);
	begin_capture();
	kw_log_set_timestamps(true);
	kw_log(KW_LOG_WARNING, "%s", newlines);
	const char *text = end_capture();

	assert_contains(text, "Z] WARNING: \\x0a");
	assert_ptr_equal(strchr(text, '\n'), text + strlen(text) - 1);
}

static void log_obeys_its_level_and_flags(void **state)
{
	begin_capture();
	kw_log_set_level(KW_LOG_STDERR, KW_LOG_WARNING);
	kw_log(KW_LOG_NOTICE, "below the level");
	kw_log(KW_LOG_WARNING, "at the level");
	kw_debug(test_flag, "flag off");
	kw_log_flag_set("unit_test", true);
	kw_debug(test_flag, "flag on");
	kw_log_flag_set("all", false);
	kw_debug(test_flag, "all off");
	assert_string_equal(end_capture(), "WARNING: at the level\nDEBUG: flag on\n");
	assert_false(kw_log_flag_set("no_such_flag", true));
}

static void errors_take_a_prefix_and_keep_their_code(void **state)
{
	struct kw_error err;

	assert_int_equal(kw_fail(&err, -ENOENT, "%s", kw_strerror(-ENOENT)), -1);
	kw_error_prefix(&err, "line %d", 7);
	assert_int_equal(err.code, -ENOENT);
	assert_string_equal(err.message, "line 7: No such file or directory");
	kw_error_prefix(&err, "%2000d", 1);
	assert_int_equal(strlen(err.message), sizeof(err.message) - 1);
}

/* The usual check value, and the examples of RFC 3720, appendix B.4. */
static void crc32c_matches_published_values(void **state)
{
	uint8_t bytes[32] = {0};

	assert_int_equal(kw_crc32c("123456789", 9), 0xe3069283);
	assert_int_equal(kw_crc32c(bytes, 0), 0);
	assert_int_equal(kw_crc32c(bytes, sizeof(bytes)), 0x8a9136aa);
	memset(bytes, 0xff, sizeof(bytes));
	assert_int_equal(kw_crc32c(bytes, sizeof(bytes)), 0x62a8ab43);
	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = i;
	assert_int_equal(kw_crc32c(bytes, sizeof(bytes)), 0x46dd794e);
}

static uint32_t crc32c_by_bits(const uint8_t *bytes, size_t length)
{
	uint32_t crc = KW_CRC32C_SEED;

	for (size_t i = 0; i < length; i++) {
		crc ^= bytes[i];
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
	}
	return ~crc;
}

static void crc32c_is_the_same_at_any_alignment_and_cut(void **state)
{
	uint64_t generator = random_seed();
	uint8_t bytes[5000];

	random_fill(&generator, bytes, sizeof(bytes));
	for (int round = 0; round < 300; round++) {
		const uint8_t *start = bytes + random_below(&generator, 64);
		uint32_t length = random_below(&generator, sizeof(bytes) - 64);
		uint32_t cut = random_below(&generator, length + 1);
		uint32_t first = kw_crc32c_update(KW_CRC32C_SEED, start, cut);

		assert_int_equal(~kw_crc32c_update(first, start + cut, length - cut),
				 crc32c_by_bits(start, length));
	}
}

#define PIECES 8
#define PIECE_MAX 16

/* The pieces, some of them empty, lie in `memory` with gaps between them that must stay zero. */
static void check_scatter_list(uint64_t *generator)
{
	uint8_t memory[PIECES * PIECE_MAX] = {0};
	uint8_t expected[sizeof(memory)] = {0};
	uint8_t data[sizeof(memory)];
	uint8_t gathered[sizeof(memory)];
	size_t places[sizeof(memory)] = {0};
	struct iovec iov[PIECES];
	uint32_t total = 0;

	for (size_t i = 0; i < PIECES; i++) {
		iov[i] = (struct iovec){memory + i * PIECE_MAX, random_below(generator, PIECE_MAX)};
		for (size_t byte = 0; byte < iov[i].iov_len; byte++)
			places[total++] = i * PIECE_MAX + byte;
	}
	uint32_t offset = random_below(generator, total + 1);
	uint32_t length = random_below(generator, total - offset + 1);
	uint32_t cut = random_below(generator, length + 1);
	struct kw_iov_cursor to = {.iov = iov, .offset = offset};
	struct kw_iov_cursor from = to;

	random_fill(generator, data, sizeof(data));
	for (size_t i = 0; i < length; i++)
		expected[places[offset + i]] = data[i];
	kw_iov_scatter(&to, data, cut);
	kw_iov_scatter(&to, data + cut, length - cut);
	assert_memory_equal(memory, expected, sizeof(memory));
	kw_iov_gather(gathered, &from, length - cut);
	kw_iov_gather(gathered + length - cut, &from, cut);
	assert_memory_equal(gathered, data, length);
}

static void scatter_lists_touch_exactly_their_range(void **state)
{
	uint64_t generator = random_seed();

	for (int round = 0; round < 2000; round++)
		check_scatter_list(&generator);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(log_escapes_control_characters),
		cmocka_unit_test(log_cuts_a_long_message_to_one_line),
		cmocka_unit_test(log_obeys_its_level_and_flags),
		cmocka_unit_test(errors_take_a_prefix_and_keep_their_code),
		cmocka_unit_test(crc32c_matches_published_values),
		cmocka_unit_test(crc32c_is_the_same_at_any_alignment_and_cut),
		cmocka_unit_test(scatter_lists_touch_exactly_their_range),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "iscsi/reader.h"
#include "unit.h"

#define DATA_MAX 300
#define STREAM_PDUS 8
#define PDU_MAX (sizeof(((struct kw_iscsi_reader *)NULL)->stash) + DATA_MAX + 8)
#define ROUNDS 3000

/* A stream of PDUs, and a receiver that compares what the reader finds with what was sent. */
struct trial {
	uint64_t generator;
	struct kw_iscsi_reader reader;
	uint8_t bytes[STREAM_PDUS * PDU_MAX];
	size_t length;
	size_t header_at[STREAM_PDUS];
	size_t data_at[STREAM_PDUS];
	unsigned int found;
	size_t room;
	uint8_t kept[DATA_MAX];
};

static void append_digest(struct trial *trial, size_t start)
{
	uint32_t digest = htole32(kw_crc32c(trial->bytes + start, trial->length - start));

	memcpy(trial->bytes + trial->length, &digest, sizeof(digest));
	trial->length += sizeof(digest);
}

static void append_pdu(struct trial *trial, unsigned int index)
{
	uint64_t *generator = &trial->generator;
	uint32_t words = random_below(generator, 4) ? 0 : random_below(generator, 256);
	uint32_t length = random_below(generator, 4) ? random_below(generator, DATA_MAX) : 0;
	uint32_t lengths = htobe32(words << 24 | length);
	uint8_t *header = trial->bytes + trial->length;

	trial->header_at[index] = trial->length;
	random_fill(generator, header, KW_ISCSI_HEADER_SIZE + words * 4);
	memcpy(header + offsetof(struct kw_iscsi_header, lengths), &lengths, sizeof(lengths));
	trial->length += KW_ISCSI_HEADER_SIZE + words * 4;
	if (trial->reader.header_digest)
		append_digest(trial, trial->header_at[index]);
	trial->data_at[index] = trial->length;
	random_fill(generator, trial->bytes + trial->length, length);
	trial->length += kw_round_up(length, 4);
	if (trial->reader.data_digest && length > 0)
		append_digest(trial, trial->data_at[index]);
}

static void begin_trial(struct trial *trial, bool header_digest, bool data_digest)
{
	*trial = (struct trial){
		.generator = trial->generator,
		.reader = {.header_digest = header_digest, .data_digest = data_digest},
	};
	for (unsigned int i = 0; i < STREAM_PDUS; i++)
		append_pdu(trial, i);
}

static void check_payload(struct trial *trial, const void *data, size_t room)
{
	size_t length = KW_MIN(room, kw_iscsi_data_length(&trial->reader.header));

	assert_memory_equal(&trial->reader.header, trial->bytes + trial->header_at[trial->found],
			    KW_ISCSI_HEADER_SIZE);
	assert_memory_equal(data, trial->bytes + trial->data_at[trial->found++], length);
}

static void place_payload(struct trial *trial, struct kw_pdu_input *input)
{
	bool tries_in_place = trial->reader.data_left > 0 && random_below(&trial->generator, 2);
	const void *data = tries_in_place ? kw_iscsi_read_in_place(&trial->reader, input) : NULL;

	if (data) {
		check_payload(trial, data, DATA_MAX);
		return;
	}
	trial->room = random_below(&trial->generator, DATA_MAX + 1);
	trial->reader.sink = (struct iovec){trial->kept, trial->room};
}

/* False at a fault. */
static bool feed_piece(struct trial *trial, struct kw_pdu_input input)
{
	const struct iovec window = kw_iscsi_window(&trial->reader);
	size_t direct = KW_MIN(window.iov_len, input.length);
	enum kw_read_event event;

	if (direct > 0)
		memcpy(window.iov_base, input.next, direct);
	kw_iscsi_window_filled(&trial->reader, direct);
	input = (struct kw_pdu_input){input.next + direct, input.length - direct};
	while ((event = kw_iscsi_read(&trial->reader, &input)) != KW_READ_MORE) {
		if (event == KW_READ_FAULT)
			return false;
		if (event == KW_READ_HEADER)
			place_payload(trial, &input);
		else
			check_payload(trial, trial->kept, trial->room);
	}
	assert_int_equal(input.length, 0);
	return true;
}

static bool feed(struct trial *trial)
{
	uint32_t longest = 1U << random_below(&trial->generator, 12);

	for (size_t at = 0, length; at < trial->length; at += length) {
		length = 1 + random_below(&trial->generator, longest);
		length = KW_MIN(length, trial->length - at);
		if (!feed_piece(trial, (struct kw_pdu_input){trial->bytes + at, length}))
			return false;
	}
	return true;
}

static void test_a_stream_may_be_cut_anywhere(void **state)
{
	struct trial trial = {.generator = random_seed()};

	for (int round = 0; round < ROUNDS; round++) {
		begin_trial(&trial, round & 1, round & 2);
		assert_true(feed(&trial));
		assert_int_equal(trial.found, STREAM_PDUS);
	}
}

static void test_no_damaged_pdu_passes_the_digests(void **state)
{
	struct trial trial = {.generator = random_seed()};

	for (int round = 0; round < ROUNDS; round++) {
		begin_trial(&trial, true, true);
		unsigned int victim = random_below(&trial.generator, STREAM_PDUS - 1);
		size_t size = trial.header_at[victim + 1] - trial.header_at[victim];

		trial.bytes[trial.header_at[victim] + random_below(&trial.generator, size)] ^= 0x10;
		feed(&trial);
		assert_int_equal(trial.found, victim);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_a_stream_may_be_cut_anywhere),
		cmocka_unit_test(test_no_damaged_pdu_passes_the_digests),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "spec/spec.h"
#include "unit.h"

#define BOTH_DIGESTS (KW_PDU_HEADER_DIGEST | KW_PDU_DATA_DIGEST)
#define DATA_MAX 600
#define PDU_MAX (KW_PDU_HEADER_MAX + DATA_MAX + KW_PDU_DIGEST_SIZE)
#define STREAM_PDUS 12

enum payload_path {
	COPIED,
	IN_PLACE,
	WINDOWED,
	DROPPED,
	PAYLOAD_PATHS,
};

struct sent_pdu {
	const uint8_t *start;
	uint32_t header_size;
	uint32_t data_length;
	bool damaged;
};

/* A stream of PDUs, and a receiver that compares what the reader finds with what was sent. */
struct stream {
	uint64_t generator;
	uint8_t bytes[STREAM_PDUS * PDU_MAX];
	size_t length;
	struct sent_pdu sent[STREAM_PDUS];

	struct kw_pdu_reader reader;
	size_t position;
	size_t received;
	enum payload_path path;
	uint8_t payload[DATA_MAX + 1]; /* Filled from its second byte, to try the offset too. */
	struct iovec iov[3];
	unsigned int uses[PAYLOAD_PATHS];
};

static void append_pdu(struct stream *stream, struct sent_pdu *sent, struct kw_pdu_format format)
{
	static const enum kw_pdu_type types[2][3] = {
		{KW_PDU_C2H_DATA, KW_PDU_RESPONSE, KW_PDU_R2T},
		{KW_PDU_H2C_DATA, KW_PDU_COMMAND, KW_PDU_COMMAND},
	};
	uint32_t choice = random_below(&stream->generator, 3);
	bool from_host = stream->reader.from_host;
	uint8_t *pdu = stream->bytes + stream->length;

	*sent = (struct sent_pdu){.start = pdu};
	if (choice == 0 || (choice == 1 && from_host))
		sent->data_length = 1 + random_below(&stream->generator, DATA_MAX);
	random_fill(&stream->generator, pdu, KW_PDU_HEADER_MAX + sent->data_length);
	sent->header_size =
		kw_pdu_seal(pdu, format, types[from_host][choice], 0, sent->data_length);
	stream->length += sent->header_size + sent->data_length;
	if (sent->data_length == 0)
		return;
	assert_int_equal(sent->header_size % ((format.alignment + 1) * 4), 0);
	if (format.digests & KW_PDU_DATA_DIGEST) {
		uint8_t *data = pdu + sent->header_size;
		uint32_t digest = kw_crc32c(data, sent->data_length);

		memcpy(data + sent->data_length, &digest, sizeof(digest));
		stream->length += sizeof(digest);
		sent->damaged = random_below(&stream->generator, 4) == 0;
		data[random_below(&stream->generator, sent->data_length + 4)] ^= sent->damaged;
	}
}

static void check_payload(struct stream *stream, const void *data)
{
	const struct sent_pdu *sent = &stream->sent[stream->received++];

	assert_int_equal(stream->reader.data_intact, !sent->damaged);
	if (stream->path != DROPPED)
		assert_memory_equal(data, sent->start + sent->header_size, sent->data_length);
}

static void check_header(struct stream *stream, struct kw_pdu_input *input)
{
	struct kw_pdu_reader *reader = &stream->reader;
	const struct sent_pdu *sent = &stream->sent[stream->received];

	assert_int_equal(reader->header_size, sent->header_size);
	assert_memory_equal(reader->header, sent->start, sent->header_size);
	assert_int_equal(reader->data_length, sent->data_length);
	if (sent->data_length == 0) {
		stream->received++;
		return;
	}
	stream->path = random_below(&stream->generator, PAYLOAD_PATHS);
	const void *data = stream->path == IN_PLACE ? kw_pdu_read_in_place(reader, input) : NULL;

	if (data) {
		stream->uses[IN_PLACE]++;
		check_payload(stream, data);
		return;
	}
	size_t cut = random_below(&stream->generator, sent->data_length + 1);

	stream->iov[0] = (struct iovec){stream->payload, cut};
	stream->iov[2] = (struct iovec){stream->payload + cut, sent->data_length + 1 - cut};
	kw_pdu_read_into(reader, stream->path == DROPPED ? NULL : stream->iov, 1);
}

static void fill_window(struct stream *stream, size_t most)
{
	struct iovec window = kw_pdu_window(&stream->reader);
	size_t length = KW_MIN(window.iov_len, most);

	if (length == 0)
		return;
	memcpy(window.iov_base, stream->bytes + stream->position, length);
	stream->position += length;
	kw_pdu_window_filled(&stream->reader, length);
	stream->uses[WINDOWED]++;
}

/* Each piece is an allocation of its own, so that ASan sees a read past it, or after it. */
static void receive(struct stream *stream, size_t length)
{
	uint8_t *piece = malloc(KW_MAX(length, 1));
	struct kw_pdu_input input = {piece, length};
	enum kw_read_event event;

	memcpy(piece, stream->bytes + stream->position, length);
	stream->position += length;
	while ((event = kw_pdu_read(&stream->reader, &input)) != KW_READ_MORE) {
		assert_int_not_equal(event, KW_READ_FAULT);
		assert_in_range(stream->received, 0, STREAM_PDUS - 1);
		if (event == KW_READ_HEADER)
			check_header(stream, &input);
		else
			check_payload(stream, stream->payload + 1);
	}
	assert_int_equal(input.length, 0);
	free(piece);
}

static void check_stream(struct stream *stream, struct kw_pdu_format format, bool from_host,
			 uint32_t longest_piece)
{
	stream->reader = (struct kw_pdu_reader){.from_host = from_host, .digests = format.digests};
	stream->length = stream->position = stream->received = 0;
	for (size_t i = 0; i < STREAM_PDUS; i++)
		append_pdu(stream, &stream->sent[i], format);
	while (stream->position < stream->length) {
		if (stream->path == WINDOWED)
			fill_window(stream, 1 + random_below(&stream->generator, longest_piece));
		size_t length = random_below(&stream->generator, longest_piece + 1);

		receive(stream, KW_MIN(length, stream->length - stream->position));
	}
	assert_int_equal(stream->received, STREAM_PDUS);
}

static void streams_cut_anywhere_come_back_whole(void **state)
{
	static const uint32_t longest_pieces[] = {1, 9, 150, 5000};
	static struct stream stream;

	stream.generator = random_seed();
	for (int digests = 0; digests <= BOTH_DIGESTS; digests++) {
		for (int alignment = 0; alignment <= KW_PDU_ALIGNMENT_MAX; alignment++) {
			struct kw_pdu_format format = {digests, alignment};

			for (size_t i = 0; i < 2 * KW_COUNT_OF(longest_pieces); i++)
				check_stream(&stream, format, i % 2, longest_pieces[i / 2]);
		}
	}
	assert_true(stream.uses[IN_PLACE] > 0 && stream.uses[WINDOWED] > 0);
}

/* The round trip above would not notice a mistake that both ends make. */
static void a_sealed_header_has_the_wire_layout(void **state)
{
	static const uint8_t common[] = {0x07, 0x07, 24, 32, 0x24, 0x10, 0, 0};
	uint8_t pdu[KW_PDU_HEADER_MAX];

	memset(pdu, 0xee, sizeof(pdu));
	assert_int_equal(kw_pdu_seal(pdu, (struct kw_pdu_format){BOTH_DIGESTS, 3}, KW_PDU_C2H_DATA,
				     KW_PDU_LAST, 4096),
			 32);
	uint32_t digest_and_padding[] = {kw_crc32c(pdu, 24), 0};

	assert_memory_equal(pdu, common, sizeof(common));
	assert_memory_equal(pdu + 24, digest_and_padding, sizeof(digest_and_padding));
}

/* Offers `pdu` in two pieces, and returns the first event. */
static enum kw_read_event read_cut(struct kw_pdu_reader *reader, const uint8_t *pdu, size_t length,
				   size_t cut)
{
	struct kw_pdu_input first = {pdu, cut};
	struct kw_pdu_input second = {pdu + cut, length - cut};
	enum kw_read_event event = kw_pdu_read(reader, &first);

	return event == KW_READ_MORE ? kw_pdu_read(reader, &second) : event;
}

#define FIELD(name) offsetof(struct kw_pdu_header, name)

static void a_malformed_header_faults_at_its_field(void **state)
{
	static const struct {
		bool from_host;
		uint8_t digests;
		struct kw_pdu_header header;
		uint32_t field;
	} cases[] = {
		{true, 0, {0x08, 0, 24, 0, 24}, FIELD(type)},
		{true, 0, {0xff, 0, 24, 0, 24}, FIELD(type)},
		{true, 0, {KW_PDU_R2T, 0, 24, 0, 24}, FIELD(type)},
		{false, 0, {KW_PDU_COMMAND, 0, 72, 0, 72}, FIELD(type)},
		{true, 0, {KW_PDU_COMMAND, 0, 24, 0, 72}, FIELD(header_length)},
		{true, 0, {KW_PDU_COMMAND, 1, 72, 0, 76}, FIELD(flags)},
		{true, 1, {KW_PDU_COMMAND, 0, 72, 0, 72}, FIELD(flags)},
		{true, 0, {KW_PDU_COMMAND, 2, 72, 72, 100}, FIELD(flags)},
		{true, 2, {KW_PDU_COMMAND, 0, 72, 72, 100}, FIELD(flags)},
		{true, 0, {KW_PDU_COMMAND, 0, 72, 0, 71}, FIELD(length)},
		{true, 1, {KW_PDU_COMMAND, 1, 72, 0, 72}, FIELD(length)},
		{true, 0, {KW_PDU_COMMAND, 0, 72, 0, 100}, FIELD(data_offset)},
		{true, 1, {KW_PDU_COMMAND, 1, 72, 72, 100}, FIELD(data_offset)},
		{true, 0, {KW_PDU_H2C_DATA, 0, 24, 200, 100}, FIELD(data_offset)},
		{true, 2, {KW_PDU_H2C_DATA, 2, 24, 24, 27}, FIELD(length)},
		{true, 0, {KW_PDU_IC_REQ, 0, 128, 128, 132}, FIELD(length)},
		{false, 0, {KW_PDU_RESPONSE, 0, 24, 24, 28}, FIELD(length)},
		{false, 0, {KW_PDU_C2H_TERM, 0, 24, 0, 153}, FIELD(length)},
	};

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		const uint8_t *pdu = (const uint8_t *)&cases[i].header;

		for (size_t cut = 0; cut <= sizeof(struct kw_pdu_header); cut++) {
			struct kw_pdu_reader reader = {.from_host = cases[i].from_host,
						       .digests = cases[i].digests};

			assert_int_equal(read_cut(&reader, pdu, sizeof(struct kw_pdu_header), cut),
					 KW_READ_FAULT);
			assert_int_equal(reader.fault.code, KW_FAULT_HEADER_FIELD);
			assert_int_equal(reader.fault.information, cases[i].field);
			assert_int_equal(reader.header_size, sizeof(struct kw_pdu_header));
			assert_memory_equal(reader.header, pdu, reader.header_size);
		}
	}
}

static void the_header_digest_catches_every_flipped_bit(void **state)
{
	uint64_t generator = random_seed();
	uint8_t pdu[PDU_MAX];

	random_fill(&generator, pdu, sizeof(pdu));
	uint32_t size = kw_pdu_seal(pdu, (struct kw_pdu_format){BOTH_DIGESTS, 0}, KW_PDU_COMMAND, 0,
				    DATA_MAX);

	for (size_t bit = 0; bit < size * 8; bit++) {
		struct kw_pdu_reader reader = {.from_host = true, .digests = BOTH_DIGESTS};

		pdu[bit / 8] ^= 1 << bit % 8;
		assert_int_equal(
			read_cut(&reader, pdu, sizeof(pdu), random_below(&generator, size)),
			KW_READ_FAULT);
		if (bit / 8 >= sizeof(struct kw_pdu_header)) {
			assert_int_equal(reader.fault.code, KW_FAULT_HEADER_DIGEST);
			assert_memory_equal(&reader.fault.information, pdu + 72,
					    KW_PDU_DIGEST_SIZE);
		}
		pdu[bit / 8] ^= 1 << bit % 8;
	}
}

/* Whatever is accepted must account for exactly the length that it claims. */
static void accepted_headers_add_up(void **state)
{
	uint64_t generator = random_seed();
	unsigned int accepted = 0;

	for (int round = 0; round < 20000; round++) {
		struct kw_pdu_format format = {random_below(&generator, 2) * KW_PDU_DATA_DIGEST, 0};
		struct kw_pdu_reader reader = {.from_host = true, .digests = format.digests};
		uint8_t pdu[KW_PDU_HEADER_MAX] = {0};

		kw_pdu_seal(pdu, format, KW_PDU_H2C_DATA, 0, random_below(&generator, 300));
		for (int i = 0; i < 2; i++)
			random_fill(&generator, pdu + random_below(&generator, 8), 1);
		enum kw_read_event event =
			read_cut(&reader, pdu, sizeof(pdu), random_below(&generator, sizeof(pdu)));

		if (event == KW_READ_FAULT)
			continue;
		accepted++;
		assert_int_equal(event, KW_READ_HEADER);
		assert_in_range(reader.header_size, reader.header->header_length, sizeof(pdu));
		assert_int_equal((uint64_t)reader.header_size + reader.data_length +
					 (reader.has_data_digest ? KW_PDU_DIGEST_SIZE : 0),
				 reader.header->length);
	}
	assert_true(accepted > 1000);
}

static void a_termination_quotes_its_culprit_without_digests(void **state)
{
	static const uint8_t start[] = {0x03, 0, 24, 0, 152, 0, 0, 0, 0x02, 0, 4, 3, 2, 1};
	struct kw_pdu_fault fault = {KW_FAULT_SEQUENCE, 0x01020304, "out of turn"};
	struct kw_pdu_reader reader = {.digests = BOTH_DIGESTS};
	uint64_t generator = random_seed();
	uint8_t culprit[KW_PDU_HEADER_MAX];
	uint8_t pdu[KW_PDU_TERM_MAX];

	random_fill(&generator, culprit, sizeof(culprit));
	struct kw_pdu_input input = {pdu, kw_pdu_build_termination(pdu, KW_PDU_C2H_TERM, &fault,
								   culprit, sizeof(culprit))};

	assert_memory_equal(pdu, start, sizeof(start));
	assert_int_equal(kw_pdu_read(&reader, &input), KW_READ_HEADER);
	assert_int_equal(reader.data_length, KW_PDU_TERM_DATA_MAX);
	assert_memory_equal(kw_pdu_read_in_place(&reader, &input), culprit, KW_PDU_TERM_DATA_MAX);
	assert_int_equal(input.length, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(streams_cut_anywhere_come_back_whole),
		cmocka_unit_test(a_sealed_header_has_the_wire_layout),
		cmocka_unit_test(a_malformed_header_faults_at_its_field),
		cmocka_unit_test(the_header_digest_catches_every_flipped_bit),
		cmocka_unit_test(accepted_headers_add_up),
		cmocka_unit_test(a_termination_quotes_its_culprit_without_digests),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "spec/tcp_reader.h"

#include <string.h>

enum trait {
	FROM_HOST = 0x1,
	FROM_TARGET = 0x2,
	DIGESTED = 0x4,
	MAY_HAVE_DATA = 0x8,
	QUOTES_HEADER = 0x10, /* Data follows the header at once, with no offset and no digest. */
};

static const struct pdu_kind {
	uint8_t header_length;
	uint8_t traits;
} kinds[] = {
	[KW_PDU_IC_REQ] = {sizeof(struct kw_pdu_initialize), FROM_HOST},
	[KW_PDU_IC_RESP] = {sizeof(struct kw_pdu_initialize), FROM_TARGET},
	[KW_PDU_H2C_TERM] = {sizeof(struct kw_pdu_terminate), FROM_HOST | QUOTES_HEADER},
	[KW_PDU_C2H_TERM] = {sizeof(struct kw_pdu_terminate), FROM_TARGET | QUOTES_HEADER},
	[KW_PDU_COMMAND] = {sizeof(struct kw_pdu_command), FROM_HOST | DIGESTED | MAY_HAVE_DATA},
	[KW_PDU_RESPONSE] = {sizeof(struct kw_pdu_response), FROM_TARGET | DIGESTED},
	[KW_PDU_H2C_DATA] = {sizeof(struct kw_pdu_transfer), FROM_HOST | DIGESTED | MAY_HAVE_DATA},
	[KW_PDU_C2H_DATA] = {sizeof(struct kw_pdu_transfer),
			     FROM_TARGET | DIGESTED | MAY_HAVE_DATA},
	[KW_PDU_R2T] = {sizeof(struct kw_pdu_transfer), FROM_TARGET | DIGESTED},
};

#define BAD_FIELD(reader, field, why) bad_field(reader, offsetof(struct kw_pdu_header, field), why)

static uint32_t bad_field(struct kw_pdu_reader *reader, uint32_t offset, const char *cause)
{
	reader->fault = (struct kw_pdu_fault){KW_FAULT_HEADER_FIELD, offset, cause};
	return 0;
}

/* For a PDU that is longer than `size`, its header and digest. */
static uint32_t measure_data(struct kw_pdu_reader *reader, const struct kw_pdu_header *header,
			     uint8_t traits, uint32_t size)
{
	if (kw_unlikely(traits & QUOTES_HEADER)) {
		reader->data_length = header->length - size;
		if (reader->data_length > KW_PDU_TERM_DATA_MAX)
			return BAD_FIELD(reader, length, "the termination request is too long");
		return size;
	}
	if (!(traits & MAY_HAVE_DATA))
		return BAD_FIELD(reader, length, "this type of PDU carries no data");
	if ((header->flags ^ reader->digests) & KW_PDU_DATA_DIGEST)
		return BAD_FIELD(reader, flags, "the data digest flag is not as agreed");
	reader->has_data_digest = reader->digests & KW_PDU_DATA_DIGEST;
	uint32_t trailer = reader->has_data_digest ? KW_PDU_DIGEST_SIZE : 0;

	if (header->data_offset < size || header->data_offset >= header->length)
		return BAD_FIELD(reader, data_offset, "the data offset is outside the PDU's data");
	if (header->length - header->data_offset <= trailer)
		return BAD_FIELD(reader, length, "the PDU has no room for its data and digest");
	reader->data_length = header->length - header->data_offset - trailer;
	return header->data_offset;
}

/* Checks the common header. Returns how many bytes precede the data, or 0 after a fault. */
static uint32_t measure(struct kw_pdu_reader *reader, const struct kw_pdu_header *header)
{
	uint8_t sender = reader->from_host ? FROM_HOST : FROM_TARGET;

	if (header->type >= KW_COUNT_OF(kinds) || !(kinds[header->type].traits & sender))
		return BAD_FIELD(reader, type,
				 "the PDU type is unknown, or not this side's to send");
	struct pdu_kind kind = kinds[header->type];
	uint32_t size = kind.header_length;

	if (header->header_length != size)
		return BAD_FIELD(reader, header_length, "the header length is wrong for its type");
	if (kind.traits & DIGESTED) {
		if ((header->flags ^ reader->digests) & KW_PDU_HEADER_DIGEST)
			return BAD_FIELD(reader, flags, "the header digest flag is not as agreed");
		size += reader->digests & KW_PDU_HEADER_DIGEST ? KW_PDU_DIGEST_SIZE : 0;
	}
	if (header->length < size)
		return BAD_FIELD(reader, length, "the PDU is shorter than its header");
	reader->data_length = 0;
	reader->has_data_digest = false;
	return header->length == size ? size : measure_data(reader, header, kind.traits, size);
}

static uint32_t load_digest(const void *bytes)
{
	uint32_t digest;

	memcpy(&digest, bytes, sizeof(digest));
	return digest;
}

static enum kw_read_event accept_header(struct kw_pdu_reader *reader, uint32_t size)
{
	const struct kw_pdu_header *header = reader->header;

	reader->header_size = size;
	if (reader->digests & KW_PDU_HEADER_DIGEST && kinds[header->type].traits & DIGESTED) {
		uint32_t digest = load_digest((const uint8_t *)header + header->header_length);

		if (digest != kw_crc32c(header, header->header_length)) {
			reader->fault = (struct kw_pdu_fault){KW_FAULT_HEADER_DIGEST, digest,
							      "the header digest is wrong"};
			return KW_READ_FAULT;
		}
	}
	reader->data_left = reader->data_length;
	reader->state = reader->data_left > 0 ? KW_READING_DATA : KW_READING_HEADER;
	reader->crc = KW_CRC32C_SEED;
	reader->destination.iov = NULL;
	return KW_READ_HEADER;
}

static enum kw_read_event read_header(struct kw_pdu_reader *reader, struct kw_pdu_input *input)
{
	uint32_t size;

	if (kw_likely(reader->stashed == 0 && input->length >= sizeof(struct kw_pdu_header))) {
		reader->header = (const struct kw_pdu_header *)input->next;
		size = measure(reader, reader->header);
		if (kw_unlikely(size == 0)) {
			reader->header_size = KW_MIN(input->length, KW_PDU_TERM_DATA_MAX);
			return KW_READ_FAULT;
		}
		if (kw_likely(size <= input->length)) {
			kw_pdu_consume(input, size);
			return accept_header(reader, size);
		}
	}
	if (!kw_pdu_stash(reader->stash, &reader->stashed, input, sizeof(struct kw_pdu_header)))
		return KW_READ_MORE;
	reader->header = (const struct kw_pdu_header *)reader->stash;
	reader->header_size = reader->stashed;
	size = measure(reader, reader->header);
	if (size == 0)
		return KW_READ_FAULT;
	if (!kw_pdu_stash(reader->stash, &reader->stashed, input, size))
		return KW_READ_MORE;
	reader->stashed = 0;
	return accept_header(reader, size);
}

static void note_data(struct kw_pdu_reader *reader, const void *data, size_t length)
{
	if (reader->has_data_digest)
		reader->crc = kw_crc32c_update(reader->crc, data, length);
	reader->data_left -= length;
}

static enum kw_read_event read_payload(struct kw_pdu_reader *reader, struct kw_pdu_input *input)
{
	size_t length = KW_MIN(reader->data_left, input->length);

	if (length > 0) {
		if (reader->destination.iov)
			kw_iov_scatter(&reader->destination, input->next, length);
		note_data(reader, input->next, length);
		kw_pdu_consume(input, length);
	}
	if (reader->data_left > 0)
		return KW_READ_MORE;
	reader->data_intact = true;
	if (reader->has_data_digest) {
		reader->state = KW_READING_DIGEST;
		if (!kw_pdu_stash(reader->stash, &reader->stashed, input, KW_PDU_DIGEST_SIZE))
			return KW_READ_MORE;
		reader->stashed = 0;
		reader->data_intact = load_digest(reader->stash) == ~reader->crc;
	}
	reader->state = KW_READING_HEADER;
	return KW_READ_PAYLOAD;
}

enum kw_read_event kw_pdu_read(struct kw_pdu_reader *reader, struct kw_pdu_input *input)
{
	if (reader->state == KW_READING_HEADER)
		return read_header(reader, input);
	return read_payload(reader, input);
}

const void *kw_pdu_read_in_place(struct kw_pdu_reader *reader, struct kw_pdu_input *input)
{
	size_t length = reader->data_length;
	size_t trailer = reader->has_data_digest ? KW_PDU_DIGEST_SIZE : 0;
	const uint8_t *data = input->next;

	if (reader->state != KW_READING_DATA || reader->data_left != length ||
	    input->length < length + trailer)
		return NULL;
	reader->data_intact = trailer == 0 || load_digest(data + length) == kw_crc32c(data, length);
	reader->data_left = 0;
	reader->state = KW_READING_HEADER;
	kw_pdu_consume(input, length + trailer);
	return data;
}

struct iovec kw_pdu_window(const struct kw_pdu_reader *reader)
{
	struct kw_iov_cursor cursor = reader->destination;

	if (reader->data_left == 0 || !cursor.iov)
		return (struct iovec){0};
	return kw_iov_take(&cursor, reader->data_left);
}

void kw_pdu_window_filled(struct kw_pdu_reader *reader, size_t length)
{
	if (length > 0)
		note_data(reader, kw_iov_take(&reader->destination, length).iov_base, length);
}

void kw_pdu_resume_payload(struct kw_pdu_reader *reader, uint32_t length, uint32_t received,
			   const struct iovec *iov, size_t offset)
{
	reader->state = KW_READING_DATA;
	reader->has_data_digest = reader->digests & KW_PDU_DATA_DIGEST;
	reader->data_length = length;
	reader->data_left = iov ? length : length - received;
	reader->crc = KW_CRC32C_SEED;
	kw_pdu_read_into(reader, iov, offset);
	if (iov)
		kw_pdu_window_filled(reader, received);
}

bool kw_pdu_resume_fragment(struct kw_pdu_reader *reader, const void *bytes, size_t length)
{
	struct kw_pdu_input input = {.next = bytes, .length = length};

	if (reader->data_left > 0)
		return length == 0;
	return kw_pdu_read(reader, &input) == KW_READ_MORE;
}

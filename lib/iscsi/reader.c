#include "iscsi/reader.h"

#include <string.h>

/* The first `size` bytes of a header or trailer, in one piece. NULL until they have all come. */
static inline const uint8_t *peek(struct kw_iscsi_reader *reader, struct kw_pdu_input *input,
				  uint32_t size)
{
	if (kw_likely(reader->stashed == 0 && input->length >= size))
		return input->next;
	return kw_pdu_stash(reader->stash, &reader->stashed, input, size) ? reader->stash : NULL;
}

static inline const uint8_t *take(struct kw_iscsi_reader *reader, struct kw_pdu_input *input,
				  uint32_t size)
{
	const uint8_t *bytes = peek(reader, input, size);

	if (kw_likely(bytes && reader->stashed == 0))
		kw_pdu_consume(input, size);
	else if (bytes)
		reader->stashed = 0;
	return bytes;
}

/* Whether the digest that follows these last bytes is right. */
static bool digest_follows(uint32_t crc, const uint8_t *bytes, size_t length)
{
	uint32_t digest;

	memcpy(&digest, bytes + length, sizeof(digest));
	return le32toh(digest) == ~kw_crc32c_update(crc, bytes, length);
}

static enum kw_read_event read_header(struct kw_iscsi_reader *reader, struct kw_pdu_input *input)
{
	const uint8_t *bytes = peek(reader, input, KW_ISCSI_HEADER_SIZE);

	if (!bytes)
		return KW_READ_MORE;
	memcpy(&reader->header, bytes, KW_ISCSI_HEADER_SIZE);
	uint32_t size = KW_ISCSI_HEADER_SIZE + kw_iscsi_extra_length(&reader->header);

	bytes = take(reader, input, size + reader->header_digest * KW_ISCSI_DIGEST_SIZE);
	if (!bytes)
		return KW_READ_MORE;
	if (reader->header_digest && !digest_follows(KW_CRC32C_SEED, bytes, size))
		return KW_READ_FAULT;
	reader->in_payload = true;
	reader->data_left = kw_iscsi_data_length(&reader->header);
	reader->sink.iov_len = 0;
	reader->crc = KW_CRC32C_SEED;
	return KW_READ_HEADER;
}

static void count_data(struct kw_iscsi_reader *reader, const void *data, size_t length)
{
	if (reader->data_digest)
		reader->crc = kw_crc32c_update(reader->crc, data, length);
	reader->data_left -= length;
}

void kw_iscsi_window_filled(struct kw_iscsi_reader *reader, size_t length)
{
	if (length == 0)
		return;
	count_data(reader, reader->sink.iov_base, length);
	reader->sink.iov_base = (char *)reader->sink.iov_base + length;
	reader->sink.iov_len -= length;
}

static void read_data(struct kw_iscsi_reader *reader, struct kw_pdu_input *input)
{
	size_t length = KW_MIN(reader->data_left, input->length);
	size_t kept = KW_MIN(length, reader->sink.iov_len);

	if (kept > 0)
		memcpy(reader->sink.iov_base, kw_pdu_consume(input, kept), kept);
	kw_iscsi_window_filled(reader, kept);
	count_data(reader, kw_pdu_consume(input, length - kept), length - kept);
}

static uint32_t trailer_size(const struct kw_iscsi_reader *reader, uint32_t data_length)
{
	return kw_iscsi_padding(data_length) + reader->data_digest * KW_ISCSI_DIGEST_SIZE;
}

enum kw_read_event kw_iscsi_read(struct kw_iscsi_reader *reader, struct kw_pdu_input *input)
{
	if (!reader->in_payload)
		return read_header(reader, input);
	uint32_t length = kw_iscsi_data_length(&reader->header);

	if (length > 0) {
		read_data(reader, input);
		const uint8_t *trailer = reader->data_left == 0
						 ? take(reader, input, trailer_size(reader, length))
						 : NULL;

		if (!trailer)
			return KW_READ_MORE;
		if (reader->data_digest &&
		    !digest_follows(reader->crc, trailer, kw_iscsi_padding(length)))
			return KW_READ_FAULT;
	}
	reader->in_payload = false;
	return KW_READ_PAYLOAD;
}

const void *kw_iscsi_read_in_place(struct kw_iscsi_reader *reader, struct kw_pdu_input *input)
{
	uint32_t length = reader->data_left;
	uint32_t size = length + trailer_size(reader, length);

	if (input->length < size ||
	    (reader->data_digest &&
	     !digest_follows(KW_CRC32C_SEED, input->next, size - KW_ISCSI_DIGEST_SIZE)))
		return NULL;
	reader->in_payload = false;
	reader->data_left = 0;
	return kw_pdu_consume(input, size);
}

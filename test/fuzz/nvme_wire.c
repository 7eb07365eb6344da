#include "nvme_wire.h"

#include "net/net.h"

#include <unistd.h>

void wire_open(struct wire *wire, int fd, bool peer_is_host,
	       void (*received)(struct wire *wire, const struct kw_pdu_header *header))
{
	memset(wire, 0, offsetof(struct wire, header));
	wire->fd = fd;
	wire->received = received;
	wire->reader.from_host = peer_is_host;
}

void wire_close(struct wire *wire)
{
	if (wire->fd >= 0)
		close(wire->fd);
	wire->fd = -1;
}

/* Sending */

static uint8_t *reserve(struct wire *wire, size_t length)
{
	if (length > sizeof(wire->backlog) - wire->queued) {
		wire->is_spoiled = true;
		return NULL;
	}
	return wire->backlog + wire->queued;
}

static void put_digest(uint8_t *bytes, size_t length)
{
	uint32_t digest = kw_crc32c(bytes, length);

	memcpy(bytes + length, &digest, sizeof(digest));
}

static void commit(struct wire *wire, uint8_t *pdu, bool has_digest)
{
	const struct kw_pdu_header header = *(struct kw_pdu_header *)pdu;
	const struct wire_damage *damage = &wire->damage;
	size_t at = damage->offset % header.length;

	wire->queued += header.length;
	if (!damage->flipped)
		return;
	if (damage->is_at_end)
		at = header.length - 1 - at;
	pdu[at] ^= damage->flipped;
	if (has_digest && !damage->keeps_digest)
		put_digest(pdu, header.header_length);
	/* Damage under a data digest must do no harm, so every check stays in force. */
	wire->is_spoiled |= !(header.flags & KW_PDU_DATA_DIGEST) || at < header.data_offset;
	wire->damage.flipped = 0;
}

void wire_put_greeting(struct wire *wire, struct kw_pdu_initialize pdu)
{
	uint8_t *bytes = reserve(wire, sizeof(pdu));

	pdu.header.header_length = sizeof(pdu);
	pdu.header.length = sizeof(pdu);
	if (bytes)
		commit(wire, memcpy(bytes, &pdu, sizeof(pdu)), false);
}

void wire_put(struct wire *wire, const void *header, const void *data, uint32_t length)
{
	const struct kw_pdu_header *common = header;
	uint8_t *pdu = reserve(wire, KW_PDU_HEADER_MAX + length + KW_PDU_DIGEST_SIZE);

	if (!pdu)
		return;
	memcpy(pdu, header,
	       common->type == KW_PDU_COMMAND ? sizeof(struct kw_pdu_command)
					      : sizeof(struct kw_pdu_transfer));
	uint32_t size = kw_pdu_seal(pdu, wire->format, common->type, common->flags, length);

	if (length > 0)
		put_digest(memcpy(pdu + size, data, length), length);
	commit(wire, pdu, wire->format.digests & KW_PDU_HEADER_DIGEST);
}

void wire_put_forged(struct wire *wire, struct fuzz_input *input)
{
	static const uint8_t types[] = {KW_PDU_RESPONSE, KW_PDU_R2T, KW_PDU_C2H_DATA,
					KW_PDU_H2C_DATA};
	static const uint8_t zeros[UINT16_MAX];
	struct kw_pdu_transfer transfer = {.header.type =
						   types[fuzz_u8(input) % KW_COUNT_OF(types)]};

	transfer.header.flags = fuzz_u8(input) & (KW_PDU_LAST | KW_PDU_SUCCESS);
	transfer.cid = fuzz_u16(input);
	transfer.tag = fuzz_u8(input);
	/* With their signs, so that sums wrap. */
	transfer.offset = (uint32_t)(int16_t)fuzz_u16(input);
	transfer.length = (uint32_t)(int16_t)fuzz_u16(input);
	const struct kw_pdu_response response = {transfer.header, .cpl.cid = transfer.cid};
	uint16_t data_length = fuzz_u16(input);

	wire->is_spoiled = true;
	if (transfer.header.type == KW_PDU_RESPONSE)
		wire_put(wire, &response, zeros, data_length);
	else
		wire_put(wire, &transfer, zeros, data_length);
}

void wire_put_raw(struct wire *wire, struct fuzz_input *input)
{
	size_t length = fuzz_u8(input);
	uint8_t *bytes = reserve(wire, length);

	wire->is_spoiled = true;
	if (!bytes)
		return;
	fuzz_take(input, bytes, length);
	wire->queued += length;
}

void wire_plan_damage(struct wire *wire, struct fuzz_input *input)
{
	wire->damage.offset = fuzz_u8(input);
	wire->damage.flipped = fuzz_u8(input);
	uint8_t flags = fuzz_u8(input);

	wire->damage.keeps_digest = flags & 1;
	wire->damage.is_at_end = flags & 2;
}

bool wire_send(struct wire *wire, size_t most)
{
	const struct iovec iov = {wire->backlog + wire->sent,
				  KW_MIN(most, wire->queued - wire->sent)};
	ssize_t sent = wire->fd >= 0 && iov.iov_len > 0 ? kw_tcp_send(wire->fd, &iov, 1) : 0;

	if (sent <= 0)
		return false;
	wire->sent += sent;
	if (wire->sent == wire->queued) {
		wire->sent = 0;
		wire->queued = 0;
	}
	return true;
}

/* Receiving */

static void take_header(struct wire *wire)
{
	struct kw_pdu_reader *reader = &wire->reader;
	const struct kw_pdu_initialize *greeting = (const void *)wire->header;

	memcpy(wire->header, reader->header, reader->header_size);
	fuzz_require(reader->data_length <= sizeof(wire->data_bytes));
	wire->data = (struct iovec){wire->data_bytes, reader->data_length};
	kw_pdu_read_into(reader, &wire->data, 0);
	if (greeting->header.type <= KW_PDU_IC_RESP)
		reader->digests = greeting->digests;
}

bool wire_receive(struct wire *wire, size_t most)
{
	static uint8_t bytes[WIRE_DATA_MAX];
	const struct iovec iov = {bytes, KW_MIN(most, sizeof(bytes))};
	ssize_t received = wire->fd >= 0 && most > 0 ? kw_tcp_receive(wire->fd, &iov, 1) : 0;

	if (received < 0)
		wire_close(wire);
	struct kw_pdu_input input = {bytes, KW_MAX(received, 0)};
	enum kw_read_event event;

	while ((event = kw_pdu_read(&wire->reader, &input)) != KW_READ_MORE) {
		fuzz_require(event != KW_READ_FAULT);
		if (event == KW_READ_HEADER)
			take_header(wire);
		else
			fuzz_require(wire->reader.data_intact);
		if (event == KW_READ_PAYLOAD || wire->data.iov_len == 0)
			wire->received(wire, (const void *)wire->header);
	}
	return received != 0;
}

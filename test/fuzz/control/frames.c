/* The messages of a hand-over, as either process reads them. */
#include "control.h"
#include "handover/steps.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAGIC "KWHO"
/* So that a message fits into the socket, with nobody reading. */
#define MOST_BYTES (16 * (size_t)KW_KIB)
#define MOST_DESCRIPTORS 253
/* The sender has always finished, so nothing waits. */
#define TIMEOUT_MS 60000

struct header {
	char magic[4];
	uint16_t version;
	uint16_t kind;
	uint32_t descriptor_count;
	uint32_t text_length;
	uint64_t bytes_length;
};

static const atomic_bool never;

static bool asks_for_much(uint64_t length, uint64_t refused_above)
{
	return length > MOST_BYTES && length <= refused_above;
}

/* The byte that carries them says how many descriptors come. */
static void send_batch(int fd, uint8_t carrier)
{
	size_t count = KW_MIN(carrier, MOST_DESCRIPTORS);
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(MOST_DESCRIPTORS * sizeof(int))];
	} rights = {.space = {0}};
	struct msghdr message = {
		.msg_iov = &(struct iovec){&carrier, 1},
		.msg_iovlen = 1,
		.msg_control = &rights,
		.msg_controllen = count > 0 ? CMSG_SPACE(count * sizeof(int)) : 0,
	};
	int passed = eventfd(0, 0);

	rights.header.cmsg_len = CMSG_LEN(count * sizeof(int));
	rights.header.cmsg_level = SOL_SOCKET;
	rights.header.cmsg_type = SCM_RIGHTS;
	for (size_t i = 0; i < count; i++)
		memcpy(CMSG_DATA(&rights.header) + i * sizeof(int), &passed, sizeof(int));
	fuzz_require(sendmsg(fd, &message, 0) == 1);
	close(passed);
}

static void send_input(int fd, const struct header *header, struct fuzz_input rest)
{
	fuzz_require(write(fd, header, sizeof(*header)) == sizeof(*header));
	if (header->descriptor_count > 0)
		send_batch(fd, fuzz_u8(&rest));
	if (header->descriptor_count > 250)
		send_batch(fd, fuzz_u8(&rest));
	fuzz_require(write(fd, rest.data, rest.size) == (ssize_t)rest.size);
	shutdown(fd, SHUT_WR);
}

static void require_same_when_sent(const struct kw_channel *from, const struct kw_channel *to,
				   enum kw_message_kind kind, const struct kw_parcel *parcel)
{
	struct kw_parcel again;
	struct kw_error err;

	require_success(kw_channel_send(from, kind, parcel, TIMEOUT_MS, &err) == 0, &err);
	require_success(kw_channel_receive(to, kind, &again, TIMEOUT_MS, &err) == 0, &err);
	require_equal(parcel->content, again.content);
	fuzz_require(again.descriptor_count == parcel->descriptor_count);
	fuzz_require(again.length == parcel->length);
	fuzz_require(again.length == 0 || memcmp(again.bytes, parcel->bytes, again.length) == 0);
	kw_parcel_release(&again);
}

static void require_cause_to_arrive(const struct kw_channel *from, const struct kw_channel *to,
				    const struct kw_error *cause)
{
	struct kw_parcel parcel;
	struct kw_error err;

	require_explanation(cause);
	kw_channel_send_failure(from, cause);
	fuzz_require(kw_channel_receive(to, KW_MESSAGE_READY, &parcel, TIMEOUT_MS, &err) < 0);
	fuzz_require(strstr(err.message, "gave up: "));
	kw_parcel_release(&parcel);
}

static void claim_descriptors(struct kw_parcel *offer)
{
	struct kw_error err = {0};

	kw_handover_inherit_descriptors(json_object_get(offer->content, "descriptors"), offer);

	int fd = kw_handover_claim("the %s", "caf\xc3\xa9");

	fuzz_require(kw_handover_claim("the %s", "caf\xc3\xa9") < 0);
	if (fd >= 0)
		fuzz_require(close(fd) == 0);
	if (kw_handover_settle_descriptors(&err) < 0)
		require_explanation(&err);
}

bool check_frames(const uint8_t *data, size_t size)
{
	struct fuzz_input input = {data, KW_MIN(size, MOST_BYTES)};
	struct kw_error err = {0};
	struct kw_parcel parcel;
	struct header header;
	int ends[2];

	fuzz_take(&input, &header, sizeof(header));
	if (memcmp(header.magic, MAGIC, 2) != 0)
		return false;
	if (asks_for_much(header.descriptor_count, KW_PARCEL_MAX_DESCRIPTORS) ||
	    asks_for_much(header.text_length, KW_PARCEL_MAX_TEXT) ||
	    asks_for_much(header.bytes_length, KW_PARCEL_MAX_BYTES))
		return true;
	fuzz_require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);

	const struct kw_channel ours = {ends[0], "the peer", &never};
	const struct kw_channel theirs = {ends[1], "this process", &never};
	enum kw_message_kind kind = KW_MESSAGE_OFFER + (header.kind + 3) % KW_MESSAGE_COMMIT;

	send_input(theirs.fd, &header, input);
	if (kw_channel_receive(&ours, kind, &parcel, TIMEOUT_MS, &err) < 0) {
		require_cause_to_arrive(&ours, &theirs, &err);
	} else if (parcel.content) {
		require_same_when_sent(&ours, &theirs, kind, &parcel);
		claim_descriptors(&parcel);
	}
	kw_parcel_release(&parcel);
	close(ends[0]);
	close(ends[1]);
	return true;
}

/*
 * Messages between the two processes. Each is a header, a byte for each batch of descriptors, the
 * JSON text, and the bytes.
 */
#include "handover/steps.h"
#include "reactor/reactor.h"
#include "util/json.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define MAGIC 0x4f48574bU /* "KWHO" */
#define BATCH 250U	  /* The kernel takes 253. */
#define CANCEL_CHECK_MS 100U
#define FAILURE_TIMEOUT_MS 100

struct header {
	uint32_t magic;
	uint16_t version;
	uint16_t kind;
	uint32_t descriptor_count;
	uint32_t text_length;
	uint64_t bytes_length;
};

union rights {
	struct cmsghdr header;
	char space[CMSG_SPACE(BATCH * sizeof(int))];
};

/* One message on its way. */
struct transfer {
	const struct kw_channel *channel;
	uint32_t timeout_ms;
	uint64_t deadline_us;
	bool releases_lock;
	struct kw_error *err;
};

uint64_t kw_channel_now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static struct transfer begin(const struct kw_channel *channel, uint32_t timeout_ms,
			     struct kw_error *err)
{
	return (struct transfer){
		.channel = channel,
		.timeout_ms = timeout_ms,
		.deadline_us = kw_channel_now_us() + (uint64_t)timeout_ms * 1000,
		.err = err,
	};
}

static int fail_as_lost(const struct transfer *transfer, int cause)
{
	if (cause == EPIPE || cause == ECONNRESET)
		return kw_fail(transfer->err, -EPIPE, "%s has ended, or has given up",
			       transfer->channel->peer);
	return kw_fail(transfer->err, -cause, "cannot talk to %s: %s", transfer->channel->peer,
		       kw_strerror(cause));
}

static int fail_as_malformed(const struct transfer *transfer, const char *fault)
{
	return kw_fail(transfer->err, -EPROTO, "%s sent a message %s", transfer->channel->peer,
		       fault);
}

static int fail_for_memory(const struct transfer *transfer)
{
	return kw_fail(transfer->err, -ENOMEM, "no memory for a message of the hand-over");
}

static int await(const struct transfer *transfer, short events)
{
	const struct kw_channel *channel = transfer->channel;
	struct pollfd wanted = {.fd = channel->fd, .events = events};

	while (!*channel->cancelled) {
		uint64_t now = kw_channel_now_us();

		if (now >= transfer->deadline_us)
			return kw_fail(transfer->err, -ETIMEDOUT, "%s did not answer within %u ms",
				       channel->peer, transfer->timeout_ms);

		uint64_t left_ms = (transfer->deadline_us - now + 999) / 1000;

		if (poll(&wanted, 1, (int)KW_MIN(left_ms, CANCEL_CHECK_MS)) > 0)
			return 0;
	}
	return kw_fail(transfer->err, -ECANCELED, "a signal told the process to stop");
}

int kw_channel_wait_from(const struct kw_channel *channel, uint64_t start_us, uint32_t timeout_ms,
			 struct kw_error *err)
{
	struct transfer transfer = begin(channel, timeout_ms, err);

	transfer.deadline_us = start_us + (uint64_t)timeout_ms * 1000;
	return await(&transfer, POLLIN);
}

int kw_channel_wait(const struct kw_channel *channel, uint32_t timeout_ms, struct kw_error *err)
{
	return kw_channel_wait_from(channel, kw_channel_now_us(), timeout_ms, err);
}

int kw_channel_check_peer(const struct kw_channel *channel, pid_t *pid, struct kw_error *err)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	if (getsockopt(channel->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
		return kw_fail(err, -errno, "cannot tell whose process %s is: %s", channel->peer,
			       kw_strerror(errno));
	if (peer.uid != geteuid())
		return kw_fail(err, -EACCES,
			       "%s runs as user %u, not %u; start the new target as the user of "
			       "the running one",
			       channel->peer, peer.uid, geteuid());
	*pid = peer.pid;
	return 0;
}

/* Sending */

/* Returns how much the socket took, which is not nothing, or -1. */
static ssize_t send_some(const struct transfer *transfer, const struct msghdr *message)
{
	for (;;) {
		ssize_t sent = sendmsg(transfer->channel->fd, message, MSG_NOSIGNAL | MSG_DONTWAIT);

		if (sent > 0)
			return sent;
		if (errno != EAGAIN && errno != EINTR)
			return fail_as_lost(transfer, errno);
		if (await(transfer, POLLOUT) < 0)
			return -1;
	}
}

static int send_all(const struct transfer *transfer, const void *data, size_t length)
{
	for (size_t done = 0; done < length;) {
		struct iovec rest = {(char *)data + done, length - done};
		struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
		ssize_t sent = send_some(transfer, &message);

		if (sent < 0)
			return -1;
		done += sent;
	}
	return 0;
}

static int send_descriptors(const struct transfer *transfer, const struct kw_parcel *parcel)
{
	for (size_t done = 0; done < parcel->descriptor_count; done += BATCH) {
		size_t size = KW_MIN(parcel->descriptor_count - done, BATCH) * sizeof(int);
		union rights rights = {.space = {0}};
		struct iovec carrier = {"", 1};
		struct msghdr message = {
			.msg_iov = &carrier,
			.msg_iovlen = 1,
			.msg_control = &rights,
			.msg_controllen = CMSG_SPACE(size),
		};

		rights.header.cmsg_len = CMSG_LEN(size);
		rights.header.cmsg_level = SOL_SOCKET;
		rights.header.cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(&rights.header), parcel->descriptors + done, size);
		if (send_some(transfer, &message) < 0)
			return -1;
	}
	return 0;
}

static int send_message(const struct transfer *transfer, enum kw_message_kind kind,
			const struct kw_parcel *parcel, const char *text)
{
	size_t text_length = strlen(text);
	struct header header = {
		.magic = MAGIC,
		.version = KW_HANDOVER_VERSION,
		.kind = kind,
		.descriptor_count = parcel->descriptor_count,
		.text_length = text_length,
		.bytes_length = parcel->length,
	};

	if (text_length > KW_PARCEL_MAX_TEXT)
		return kw_fail(transfer->err, -EFBIG, "the state is too large to be handed over");
	if (send_all(transfer, &header, sizeof(header)) < 0 ||
	    send_descriptors(transfer, parcel) < 0)
		return -1;
	/* No sooner, since control code may close those descriptors. */
	if (transfer->releases_lock)
		kw_control_unlock();

	int status = send_all(transfer, text, text_length);

	if (status == 0)
		status = send_all(transfer, parcel->bytes, parcel->length);
	if (transfer->releases_lock)
		kw_control_lock();
	return status;
}

/* A peer that takes no more has perhaps said why. */
static void look_for_cause(const struct kw_channel *channel, struct kw_error *err)
{
	struct kw_parcel parcel;
	struct kw_error cause = {0};

	kw_channel_receive(channel, KW_MESSAGE_FAILURE, &parcel, FAILURE_TIMEOUT_MS, &cause);
	if (cause.code == -ECANCELED)
		*err = cause;
	kw_parcel_release(&parcel);
}

static int send_parcel(const struct transfer *transfer, enum kw_message_kind kind,
		       const struct kw_parcel *parcel)
{
	static const struct kw_parcel empty;
	char *text = parcel ? kw_json_write(parcel->content, JSON_COMPACT) : strdup("");
	int status = text ? send_message(transfer, kind, parcel ? parcel : &empty, text)
			  : fail_for_memory(transfer);

	free(text);
	if (status < 0 && transfer->err->code == -EPIPE)
		look_for_cause(transfer->channel, transfer->err);
	return status;
}

int kw_channel_send(const struct kw_channel *channel, enum kw_message_kind kind,
		    const struct kw_parcel *parcel, uint32_t timeout_ms, struct kw_error *err)
{
	struct transfer transfer = begin(channel, timeout_ms, err);

	return send_parcel(&transfer, kind, parcel);
}

int kw_channel_send_offer(const struct kw_channel *channel, const struct kw_parcel *parcel,
			  uint32_t timeout_ms, struct kw_error *err)
{
	struct transfer transfer = begin(channel, timeout_ms, err);

	transfer.releases_lock = true;
	return send_parcel(&transfer, KW_MESSAGE_OFFER, parcel);
}

void kw_channel_send_failure(const struct kw_channel *channel, const struct kw_error *cause)
{
	struct kw_parcel parcel = {.bytes = (char *)cause->message,
				   .length = strlen(cause->message)};
	struct kw_error ignored;
	struct transfer transfer = begin(channel, FAILURE_TIMEOUT_MS, &ignored);

	send_message(&transfer, KW_MESSAGE_FAILURE, &parcel, "");
}

/* Receiving */

static ssize_t receive_some(const struct transfer *transfer, struct msghdr *message)
{
	for (;;) {
		ssize_t received =
			recvmsg(transfer->channel->fd, message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

		if (received > 0)
			return received;
		if (received == 0)
			return fail_as_lost(transfer, EPIPE);
		if (errno != EAGAIN && errno != EINTR)
			return fail_as_lost(transfer, errno);
		if (await(transfer, POLLIN) < 0)
			return -1;
	}
}

static int receive_all(const struct transfer *transfer, void *data, size_t length)
{
	for (size_t done = 0; done < length;) {
		struct iovec rest = {(char *)data + done, length - done};
		struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
		ssize_t received = receive_some(transfer, &message);

		if (received < 0)
			return -1;
		done += received;
	}
	return 0;
}

static int receive_batch(const struct transfer *transfer, struct kw_parcel *parcel)
{
	size_t room = parcel->descriptor_capacity - parcel->descriptor_count;
	size_t wanted = KW_MIN(room, BATCH);
	size_t count = 0;
	union rights rights;
	char byte;
	struct iovec carrier = {&byte, 1};
	/* The kernel closes what does not fit, so no more arrive than there is room for. */
	struct msghdr message = {
		.msg_iov = &carrier,
		.msg_iovlen = 1,
		.msg_control = &rights,
		.msg_controllen = CMSG_LEN(wanted * sizeof(int)),
	};

	if (receive_some(transfer, &message) < 0)
		return -1;
	if (CMSG_FIRSTHDR(&message) && rights.header.cmsg_type == SCM_RIGHTS)
		count = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
	memcpy(parcel->descriptors + parcel->descriptor_count, CMSG_DATA(&rights.header),
	       count * sizeof(int));
	parcel->descriptor_count += count;
	if (count < wanted && message.msg_flags & MSG_CTRUNC)
		return kw_fail(transfer->err, -EMFILE,
			       "cannot take %zu descriptors from %s; raise the limit on open files",
			       parcel->descriptor_capacity, transfer->channel->peer);
	return count == wanted ? 0 : fail_as_malformed(transfer, "without its descriptors");
}

static int receive_descriptors(const struct transfer *transfer, struct kw_parcel *parcel,
			       size_t count)
{
	if (count == 0)
		return 0;
	parcel->owns_descriptors = true;
	parcel->descriptors = calloc(count, sizeof(int));
	if (!parcel->descriptors)
		return fail_for_memory(transfer);
	parcel->descriptor_capacity = count;
	while (parcel->descriptor_count < count) {
		if (receive_batch(transfer, parcel) < 0)
			return -1;
	}
	return 0;
}

static int receive_text(const struct transfer *transfer, struct kw_parcel *parcel, size_t length)
{
	if (length == 0)
		return 0;

	char *text = malloc(length);
	int status = text ? receive_all(transfer, text, length) : fail_for_memory(transfer);

	if (status == 0)
		parcel->content = kw_json_read(text, length, JSON_REJECT_DUPLICATES, NULL);
	free(text);
	if (status == 0 && !parcel->content)
		return fail_as_malformed(transfer, "that is not JSON");
	return status;
}

static int receive_bytes(const struct transfer *transfer, struct kw_parcel *parcel, size_t length)
{
	if (length == 0)
		return 0;
	parcel->bytes = malloc(length + 1);
	if (!parcel->bytes)
		return fail_for_memory(transfer);
	parcel->length = length;
	parcel->capacity = length;
	parcel->bytes[length] = '\0';
	return receive_all(transfer, parcel->bytes, length);
}

static int check_header(const struct transfer *transfer, const struct header *header,
			enum kw_message_kind kind)
{
	if (header->magic != MAGIC)
		return fail_as_malformed(transfer, "that is no part of a hand-over");
	if (header->version != KW_HANDOVER_VERSION)
		return kw_fail(transfer->err, -EPROTONOSUPPORT,
			       "%s speaks version %u of the hand-over, and this release %u",
			       transfer->channel->peer, header->version, KW_HANDOVER_VERSION);
	if (header->kind != kind && header->kind != KW_MESSAGE_FAILURE)
		return fail_as_malformed(transfer, "out of turn");
	if (header->descriptor_count > KW_PARCEL_MAX_DESCRIPTORS ||
	    header->text_length > KW_PARCEL_MAX_TEXT || header->bytes_length > KW_PARCEL_MAX_BYTES)
		return fail_as_malformed(transfer, "that is too large");
	return 0;
}

int kw_channel_receive(const struct kw_channel *channel, enum kw_message_kind kind,
		       struct kw_parcel *parcel, uint32_t timeout_ms, struct kw_error *err)
{
	struct transfer transfer = begin(channel, timeout_ms, err);
	struct header header;

	*parcel = (struct kw_parcel){0};
	if (receive_all(&transfer, &header, sizeof(header)) < 0 ||
	    check_header(&transfer, &header, kind) < 0 ||
	    receive_descriptors(&transfer, parcel, header.descriptor_count) < 0 ||
	    receive_text(&transfer, parcel, header.text_length) < 0 ||
	    receive_bytes(&transfer, parcel, header.bytes_length) < 0)
		return -1;
	if (header.kind == KW_MESSAGE_FAILURE)
		return kw_fail(err, -ECANCELED, "%s gave up: %s", channel->peer,
			       parcel->bytes ? parcel->bytes : "it did not say why");
	return 0;
}

/* What each message of a front end means. */
#include "vhost/core.h"
#include "vhost/inflight.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define SIZE_OF(member) sizeof(((union kw_vhost_payload *)NULL)->member)
#define END_OF(member) (offsetof(union kw_vhost_payload, member) + SIZE_OF(member))

bool kw_vhost_send(int socket, struct kw_vhost_header header, const void *payload, int fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = {0};
	struct iovec parts[] = {{&header, sizeof(header)}, {(void *)payload, header.size}};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = KW_COUNT_OF(parts)};

	if (fd >= 0) {
		struct cmsghdr *rights = (struct cmsghdr *)control;

		rights->cmsg_len = CMSG_LEN(sizeof(fd));
		rights->cmsg_level = SOL_SOCKET;
		rights->cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
		message.msg_control = control;
		message.msg_controllen = sizeof(control);
	}
	return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) ==
	       (ssize_t)(sizeof(header) + header.size);
}

struct call {
	struct kw_vhost_connection *connection;
	struct kw_vhost_message *message;
	union kw_vhost_payload *payload;
	struct kw_vhost_ring *ring; /* If the message names one. */
	struct kw_error *err;
};

static int reply(const struct call *call, uint32_t size, int fd)
{
	kw_vhost_reply(call->connection, call->message->header.type, call->payload, size, fd);
	return KW_VHOST_DONE;
}

/* -1 if none came. */
static int keep_fd(const struct call *call)
{
	int fd = call->message->fd_count > 0 ? call->message->fds[0] : -1;

	call->message->fds[0] = -1;
	return fd;
}

/* The device */

static int leave_to_library(const struct call *call)
{
	return KW_VHOST_FOR_LIBRARY;
}

static int set_features(const struct call *call)
{
	uint64_t unknown =
		call->payload->number & ~kw_vhost_features(call->connection->session->controller);

	if (unknown)
		return kw_fail(call->err, -EINVAL, "the features %#" PRIx64 " were not offered",
			       unknown);
	call->connection->features = call->payload->number;
	return KW_VHOST_FOR_LIBRARY;
}

static int reset_owner(const struct call *call)
{
	kw_vhost_reset(call->connection);
	return KW_VHOST_DONE;
}

static int get_queue_count(const struct call *call)
{
	call->payload->number = KW_VHOST_MAX_QUEUES;
	return reply(call, SIZE_OF(number), -1);
}

static int set_notice_socket(const struct call *call)
{
	kw_vhost_replace_fd(&call->connection->notice_socket, keep_fd(call));
	return KW_VHOST_DONE;
}

static int get_config(const struct call *call)
{
	struct kw_vhost_controller *controller = call->connection->session->controller;
	_Alignas(8) uint8_t space[KW_VHOST_CONFIG_SIZE] = {0};
	uint32_t offset = call->payload->config.offset;
	uint32_t size = call->payload->config.size;

	/* An empty reply is the protocol's way to refuse. */
	if (!controller->ops->read_config || offset > sizeof(space) ||
	    size > sizeof(space) - offset)
		return reply(call, 0, -1);
	controller->ops->read_config(controller, space);
	call->connection->config_is_stale = false;
	memcpy(call->payload->config.bytes, space + offset, size);
	return reply(call, END_OF(config.flags) + size, -1);
}

static int set_memory_table(const struct call *call)
{
	uint32_t count = call->payload->memory.count;

	if (count != call->message->fd_count ||
	    call->message->header.size <
		    END_OF(memory.padding) + count * SIZE_OF(memory.regions[0]))
		return kw_fail(call->err, -EINVAL, "%u regions come with %u files in %u bytes",
			       count, call->message->fd_count, call->message->header.size);

	struct kw_vhost_memory *memory =
		kw_vhost_memory_create(call->payload->memory.regions, call->message->fds, count,
				       call->connection->memory, call->err);

	return memory ? kw_vhost_set_memory(call->connection, memory, call->err) : KW_VHOST_FAILED;
}

/* The in-flight area */

/* 0 if it cannot be had. */
static size_t inflight_size(const struct call *call)
{
	uint16_t queue_count = call->payload->inflight.queue_count;
	uint16_t queue_size = call->payload->inflight.queue_size;

	if (queue_count > 0 && queue_count <= KW_VHOST_MAX_QUEUES &&
	    queue_size <= KW_VHOST_MAX_QUEUE_SIZE)
		return queue_count * kw_inflight_area_size(queue_size);
	kw_error_set(call->err, -EINVAL, "%u queues of %u entries are not 1 to %d of at most %d",
		     queue_count, queue_size, KW_VHOST_MAX_QUEUES, KW_VHOST_MAX_QUEUE_SIZE);
	return 0;
}

/* A guest's queues can be longer than QEMU said they would be. Unused entries take no memory. */
static size_t roomy_inflight_size(const struct call *call)
{
	return call->payload->inflight.queue_count * kw_inflight_area_size(KW_VHOST_MAX_QUEUE_SIZE);
}

static int use_inflight_file(const struct call *call, int fd, size_t size)
{
	struct kw_vhost_connection *connection = call->connection;
	struct kw_vhost_mapping *mapping =
		kw_vhost_mapping_create(fd, call->payload->inflight.offset, size, call->err);

	if (!mapping)
		return KW_VHOST_FAILED;
	kw_vhost_mapping_release(connection->inflight);
	connection->inflight = mapping;
	connection->inflight_queue_count = call->payload->inflight.queue_count;
	connection->inflight_queue_size = size == roomy_inflight_size(call)
						  ? KW_VHOST_MAX_QUEUE_SIZE
						  : call->payload->inflight.queue_size;
	return KW_VHOST_DONE;
}

static int get_inflight_file(const struct call *call)
{
	if (inflight_size(call) == 0)
		return KW_VHOST_FAILED;

	size_t size = roomy_inflight_size(call);
	int fd = memfd_create("vhost-inflight", MFD_CLOEXEC);
	int outcome;

	call->payload->inflight.size = size;
	call->payload->inflight.offset = 0;
	if (fd < 0 || ftruncate(fd, (off_t)size) < 0)
		outcome = kw_fail(call->err, -errno, "cannot make a file: %s", kw_strerror(errno));
	else
		outcome = use_inflight_file(call, fd, size);
	if (outcome == KW_VHOST_DONE)
		reply(call, SIZE_OF(inflight), fd);
	kw_vhost_replace_fd(&fd, -1);
	return outcome;
}

static int set_inflight_file(const struct call *call)
{
	size_t size = inflight_size(call);

	if (size == 0)
		return KW_VHOST_FAILED;
	if (call->payload->inflight.size < size ||
	    call->payload->inflight.offset % _Alignof(struct kw_inflight_area) != 0)
		return kw_fail(call->err, -EINVAL, "the area is misaligned, or under %zu bytes",
			       size);
	if (call->payload->inflight.size == roomy_inflight_size(call))
		size = roomy_inflight_size(call);
	return use_inflight_file(call, call->message->fds[0], size);
}

/* Queues. A size, an address or a base counts from the next start. */

static int set_size(const struct call *call)
{
	uint32_t size = call->payload->state.value;

	if (!kw_is_power_of_two(size) || size > KW_VHOST_MAX_QUEUE_SIZE)
		return kw_fail(call->err, -EINVAL, "%u entries are not a power of two up to %d",
			       size, KW_VHOST_MAX_QUEUE_SIZE);
	call->ring->size = size;
	return KW_VHOST_DONE;
}

static int set_addresses(const struct call *call)
{
	call->ring->addresses = call->payload->ring.addresses;
	return KW_VHOST_DONE;
}

static int set_base(const struct call *call)
{
	call->ring->base = call->payload->state.value;
	return KW_VHOST_DONE;
}

static int get_base(const struct call *call)
{
	kw_vhost_ring_stop(call->ring);
	kw_vhost_replace_fd(&call->ring->kick_fd, -1);
	call->ring->is_wanted = false;
	call->ring->is_disabled = false;
	kw_vhost_ring_report_base(call->connection, call->ring);
	return KW_VHOST_DONE;
}

/* It starts the queue without waiting to be enabled, since older front ends never do that. */
static int set_kick(const struct call *call)
{
	kw_vhost_ring_stop(call->ring);
	kw_vhost_replace_fd(&call->ring->kick_fd, keep_fd(call));
	call->ring->is_wanted = true;
	return kw_vhost_ring_update(call->connection, call->ring, call->err);
}

static int set_enabled(const struct call *call)
{
	call->ring->is_disabled = call->payload->state.value == 0;
	return kw_vhost_ring_update(call->connection, call->ring, call->err);
}

static int set_signal(const struct call *call)
{
	struct kw_vhost_ring *ring = call->ring;
	bool is_call = call->message->header.type == KW_VHOST_SET_VRING_CALL;
	int fd = keep_fd(call);

	if (ring->queue)
		kw_vhost_queue_set_signals(ring->queue, is_call ? fd : ring->call_fd,
					   is_call ? ring->error_fd : fd);
	kw_vhost_replace_fd(is_call ? &ring->call_fd : &ring->error_fd, fd);
	return KW_VHOST_DONE;
}

/* Dispatch */

enum trait {
	HAS_REPLY = 0x01,
	NAMES_RING = 0x02,
	HAS_RING_FD = 0x04, /* Names a ring too, in another way. */
	HAS_FD = 0x08,
	HAS_FDS = 0x10,
};

#define KIND(type, ...) [KW_VHOST_##type] = {#type, __VA_ARGS__}

static const struct kind {
	const char *name;
	int (*handle)(const struct call *call);
	uint32_t least_size;
	unsigned int traits;
} kinds[] = {
	KIND(GET_FEATURES, leave_to_library, 0, HAS_REPLY),
	KIND(SET_FEATURES, set_features, SIZE_OF(number)),
	KIND(SET_OWNER, leave_to_library),
	KIND(RESET_OWNER, reset_owner),
	KIND(SET_MEM_TABLE, set_memory_table, END_OF(memory.padding), HAS_FDS),
	KIND(SET_VRING_NUM, set_size, SIZE_OF(state), NAMES_RING),
	KIND(SET_VRING_ADDR, set_addresses, SIZE_OF(ring), NAMES_RING),
	KIND(SET_VRING_BASE, set_base, SIZE_OF(state), NAMES_RING),
	KIND(GET_VRING_BASE, get_base, SIZE_OF(state), NAMES_RING | HAS_REPLY),
	KIND(SET_VRING_KICK, set_kick, SIZE_OF(number), HAS_RING_FD),
	KIND(SET_VRING_CALL, set_signal, SIZE_OF(number), HAS_RING_FD),
	KIND(SET_VRING_ERR, set_signal, SIZE_OF(number), HAS_RING_FD),
	KIND(GET_PROTOCOL_FEATURES, leave_to_library, 0, HAS_REPLY),
	KIND(SET_PROTOCOL_FEATURES, leave_to_library, SIZE_OF(number)),
	KIND(GET_QUEUE_NUM, get_queue_count, 0, HAS_REPLY),
	KIND(SET_VRING_ENABLE, set_enabled, SIZE_OF(state), NAMES_RING),
	KIND(SET_BACKEND_REQ_FD, set_notice_socket, 0, HAS_FD),
	KIND(GET_CONFIG, get_config, END_OF(config.flags), HAS_REPLY),
	KIND(GET_INFLIGHT_FD, get_inflight_file, END_OF(inflight.queue_size), HAS_REPLY),
	KIND(SET_INFLIGHT_FD, set_inflight_file, END_OF(inflight.queue_size), HAS_FD),
};

static int dispatch(const struct kind *kind, struct call *call)
{
	struct kw_vhost_message *message = call->message;
	uint32_t index = kind->traits & NAMES_RING ? call->payload->state.index : 0;
	uint32_t fd_count = kind->traits & HAS_FD ? 1 : 0;

	/* An acknowledgement must be taken neither for a reply, nor for one that is still due. */
	if (kind->traits & HAS_REPLY || call->connection->awaited_ring)
		message->header.flags &= ~KW_VHOST_NEEDS_ACK;
	if (call->connection->awaited_ring)
		return kw_fail(call->err, -EBUSY, "it did not wait for a queue to stop");
	if (!kind->handle)
		return kw_fail(call->err, -ENOTSUP, "type %u is not supported",
			       message->header.type);
	if (kind->traits & HAS_RING_FD) {
		index = call->payload->number & KW_VHOST_QUEUE_INDEX_MASK;
		fd_count = call->payload->number & KW_VHOST_NO_FD ? 0 : 1;
	}
	if (message->header.size < kind->least_size ||
	    (message->fd_count != fd_count && !(kind->traits & HAS_FDS)))
		return kw_fail(call->err, -EINVAL, "it cannot have %u bytes and %u descriptors",
			       message->header.size, message->fd_count);
	if (index >= KW_VHOST_MAX_QUEUES)
		return kw_fail(call->err, -EINVAL, "there is no queue %u", index);
	call->ring = &call->connection->rings[index];
	return kind->handle(call);
}

enum kw_vhost_outcome kw_vhost_handle(struct kw_vhost_connection *connection,
				      struct kw_vhost_message *message)
{
	const struct kind *kind =
		&kinds[message->header.type < KW_COUNT_OF(kinds) ? message->header.type : 0];
	struct kw_error err;
	struct call call = {connection, message, &message->payload, .err = &err};
	int outcome = dispatch(kind, &call);

	if (outcome == KW_VHOST_FAILED)
		kw_log(KW_LOG_WARNING, "vhost %s: refused %s: %s", connection->name,
		       kind->name ? kind->name : "a message", err.message);
	return outcome;
}

/* The messages of the vhost-user protocol that storage devices use. */
#pragma once

#include "vhost/device.h"
#include "vhost/memory.h"

enum kw_vhost_message_type {
	KW_VHOST_GET_FEATURES = 1,
	KW_VHOST_SET_FEATURES = 2,
	KW_VHOST_SET_OWNER = 3,
	KW_VHOST_RESET_OWNER = 4,
	KW_VHOST_SET_MEM_TABLE = 5,
	KW_VHOST_SET_VRING_NUM = 8,
	KW_VHOST_SET_VRING_ADDR = 9,
	KW_VHOST_SET_VRING_BASE = 10,
	KW_VHOST_GET_VRING_BASE = 11,
	KW_VHOST_SET_VRING_KICK = 12,
	KW_VHOST_SET_VRING_CALL = 13,
	KW_VHOST_SET_VRING_ERR = 14,
	KW_VHOST_GET_PROTOCOL_FEATURES = 15,
	KW_VHOST_SET_PROTOCOL_FEATURES = 16,
	KW_VHOST_GET_QUEUE_NUM = 17,
	KW_VHOST_SET_VRING_ENABLE = 18,
	KW_VHOST_SET_BACKEND_REQ_FD = 21,
	KW_VHOST_GET_CONFIG = 24,
	KW_VHOST_GET_INFLIGHT_FD = 31,
	KW_VHOST_SET_INFLIGHT_FD = 32,
};

/* From us, on the channel that KW_VHOST_SET_BACKEND_REQ_FD gives. */
#define KW_VHOST_CONFIG_CHANGE 2

enum kw_vhost_message_flag {
	KW_VHOST_VERSION = 0x1,
	KW_VHOST_IS_REPLY = 0x4,
	KW_VHOST_NEEDS_ACK = 0x8,
};

#define KW_VHOST_F_PROTOCOL_FEATURES (1ULL << 30)

enum kw_vhost_protocol_feature {
	KW_VHOST_PROTOCOL_MQ = 1 << 0,
	KW_VHOST_PROTOCOL_REPLY_ACK = 1 << 3,
	KW_VHOST_PROTOCOL_BACKEND_REQ = 1 << 5,
	KW_VHOST_PROTOCOL_CONFIG = 1 << 9,
	KW_VHOST_PROTOCOL_INFLIGHT = 1 << 12,
};

/* In the number that comes with a queue's descriptor. */
#define KW_VHOST_QUEUE_INDEX_MASK 0xff
#define KW_VHOST_NO_FD 0x100

struct kw_vhost_header {
	uint32_t type;
	uint32_t flags;
	uint32_t size;
};

struct kw_vhost_ring_addresses {
	uint64_t descriptors;
	uint64_t used;
	uint64_t available;
};

union kw_vhost_payload {
	uint64_t number;
	struct {
		uint32_t index;
		uint32_t value;
	} state;
	struct {
		uint32_t index;
		uint32_t flags;
		struct kw_vhost_ring_addresses addresses;
	} ring;
	struct {
		uint32_t count;
		uint32_t padding;
		struct kw_vhost_region_spec regions[KW_VHOST_MAX_REGIONS];
	} memory;
	struct {
		uint32_t offset;
		uint32_t size;
		uint32_t flags;
		uint8_t bytes[KW_VHOST_CONFIG_SIZE];
	} config;
	struct {
		uint64_t size;
		uint64_t offset;
		uint16_t queue_count;
		uint16_t queue_size;
	} inflight;
};

struct kw_vhost_message {
	struct kw_vhost_header header;
	union kw_vhost_payload payload;
	/* Whoever keeps one puts -1 in its place. The rest are closed. */
	int fds[KW_VHOST_MAX_REGIONS];
	uint32_t fd_count;
};

enum kw_vhost_outcome {
	KW_VHOST_FAILED = -1,
	KW_VHOST_DONE,
	KW_VHOST_FOR_LIBRARY, /* DPDK answers it. */
};

/* Never waits. `fd` goes along unless it is -1. False if the socket did not take it all. */
bool kw_vhost_send(int socket, struct kw_vhost_header header, const void *payload, int fd);

/* virtio-blk: one bdev as a guest's disk. */
#pragma once

#include "bdev/bdev.h"
#include "vhost/device.h"

#include <linux/virtio_blk.h>

#define KW_BLK_SECTOR_SIZE 512
/* What guests are told. */
#define KW_BLK_MAX_SEGMENTS 126
#define KW_BLK_MAX_SEGMENT_SIZE (256 * KW_KIB)
#define KW_BLK_MAX_RANGE_SECTORS (1024 * KW_MIB / KW_BLK_SECTOR_SIZE)

struct kw_blk_session {
	struct kw_vhost_session core;
	struct kw_bdev_channel *channel; /* NULL once the bdev has gone. */
	uint32_t sectors_per_block;
	bool read_only;
	char serial[VIRTIO_BLK_ID_BYTES];
	bool channel_is_closing;
	struct kw_task channel_closed;
};

struct kw_blk_request {
	struct kw_vhost_request core;
	uint8_t *status;
	struct kw_sender sender;
	struct kw_io io;
};

void kw_blk_submit(struct kw_vhost_request *core);
void kw_blk_prefetch(const struct kw_vhost_request *core);

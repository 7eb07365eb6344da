/* What a LUN says of itself: INQUIRY and its pages, its capacity, and its neighbours. */
#include "scsi/internal.h"

/* Hosts name disks by these two, and by the designators below. None can ever change. */
#define VENDOR "Keelway "
#define PRODUCT "Disk            "
#define SERIAL_SIZE 32

#define STANDARD_SIZE 96
#define FIXED_PAGE_SIZE 64

/* A ratio that is no power of two cannot be told. */
static uint32_t blocks_per_physical(const struct kw_scsi_path *path)
{
	uint32_t ratio = path->info->physical_block_size / path->block_size;

	return kw_is_power_of_two(ratio) && ratio <= 1U << 15 ? ratio : 1;
}

static size_t put_standard_data(uint8_t *data, const struct kw_scsi_task *task, bool has_lun)
{
	static const char names[28] __attribute__((nonstring)) = VENDOR PRODUCT "0001";

	data[0] = has_lun ? 0x00 : 0x7f; /* A disk, or nothing at this number. */
	data[2] = 0x06;			 /* SPC-4 */
	data[3] = 0x12;			 /* HISUP, and the only format there is. */
	data[4] = STANDARD_SIZE - 5;
	data[6] = kw_scsi_is_iscsi(task->nexus) ? 0x10 : 0; /* MULTIP */
	data[7] = 0x02;					    /* CMDQUE */
	memcpy(&data[8], names, sizeof(names));
	kw_put_be(&data[58], 2, 0x00a0); /* SAM-5 */
	kw_put_be(&data[60], 2, 0x0460); /* SPC-4 */
	kw_put_be(&data[62], 2, 0x04c0); /* SBC-3 */
	kw_put_be(&data[64], 2, kw_scsi_is_iscsi(task->nexus) ? 0x0960 : 0);
	return STANDARD_SIZE;
}

/* Pages of vital product data. Each function fills in what follows the header, and sizes it. */

static size_t put_serial_page(uint8_t *page, const struct kw_scsi_path *path)
{
	for (size_t i = 0; i < SERIAL_SIZE; i++)
		page[4 + i] = "0123456789abcdef"[path->info->uuid[i / 2] >> (i % 2 ? 0 : 4) & 0xf];
	return 4 + SERIAL_SIZE;
}

/* The first two bytes of a designator: protocol, code set, what it names, and its type. */
enum designator_kind {
	LUN_NAA = 0x0103,
	ISCSI_RELATIVE_PORT = 0x5194,
	ISCSI_PORT_NAME = 0x5398,
	ISCSI_DEVICE_NAME = 0x53a8,
};

static uint8_t *put_designator(uint8_t *at, enum designator_kind kind, const void *value,
			       size_t size)
{
	kw_put_be(at, 2, kind);
	at[3] = kw_round_up(size, 4);
	memcpy(&at[4], value, size);
	return at + 4 + at[3];
}

/*
 * The LUN has one designator. Given a T10 vendor ID too, Linux and multipath-tools would take that
 * for the WWID, while udev took the NAA.
 */
static size_t put_identification(uint8_t *page, const struct kw_scsi_path *path)
{
	const struct kw_scsi_nexus *nexus = path->nexus;
	const char *name = nexus->device->name;
	uint8_t port[4];
	uint8_t *end = put_designator(&page[4], LUN_NAA, path->naa, sizeof(path->naa));

	if (!kw_scsi_is_iscsi(nexus))
		return end - page;
	kw_put_be(port, sizeof(port), nexus->relative_port);
	end = put_designator(end, ISCSI_RELATIVE_PORT, port, sizeof(port));
	end = put_designator(end, ISCSI_PORT_NAME, nexus->target_port,
			     strlen(nexus->target_port) + 1);
	return put_designator(end, ISCSI_DEVICE_NAME, name, strlen(name) + 1) - page;
}

static size_t put_extended_data(uint8_t *page, const struct kw_scsi_path *path)
{
	bool keeps_order = kw_scsi_is_iscsi(path->nexus);

	page[5] = keeps_order ? 0x07 : 0x01;   /* SIMPSUP, and perhaps HEADSUP and ORDSUP */
	page[6] = path->info->has_write_cache; /* V_SUP */
	page[7] = 0x01;			       /* LUICLR */
	page[13] = KW_SCSI_SENSE_SIZE;
	return FIXED_PAGE_SIZE;
}

/* There is no optimal transfer length, because Linux would send nothing longer. */
static size_t put_block_limits(uint8_t *page, const struct kw_scsi_path *path)
{
	const struct kw_bdev_info *info = path->info;
	uint32_t physical = blocks_per_physical(path);

	page[5] = kw_scsi_max_compare_write_blocks(path);
	kw_put_be(&page[6], 2, physical);
	kw_put_be(&page[8], 4, path->max_transfer_blocks);
	if (info->can_unmap) {
		kw_put_be(&page[20], 4, KW_SCSI_MAX_UNMAP_BLOCKS);
		kw_put_be(&page[24], 4, KW_SCSI_MAX_UNMAP_DESCRIPTORS);
		kw_put_be(&page[28], 4, KW_MAX(info->unmap_granularity, physical));
	}
	kw_put_be(&page[36], 8, kw_scsi_max_write_same_blocks(path));
	return FIXED_PAGE_SIZE;
}

static size_t put_characteristics(uint8_t *page, const struct kw_scsi_path *path)
{
	page[5] = 1; /* It does not rotate. */
	return FIXED_PAGE_SIZE;
}

static size_t put_provisioning(uint8_t *page, const struct kw_scsi_path *path)
{
	if (path->info->can_unmap) {
		page[5] = 0xe0 | kw_scsi_unmaps_to_zeros(path)
					 << 2; /* LBPU, LBPWS, LBPWS10; LBPRZ */
		page[6] = 0x02;		       /* Thin. */
	}
	return 8;
}

static size_t put_page_list(uint8_t *page, const struct kw_scsi_path *path);

static const struct {
	uint8_t code;
	size_t (*put)(uint8_t *page, const struct kw_scsi_path *path);
} pages[] = {
	{0x00, put_page_list},	   {0x80, put_serial_page},  {0x83, put_identification},
	{0x86, put_extended_data}, {0xb0, put_block_limits}, {0xb1, put_characteristics},
	{0xb2, put_provisioning},
};

static size_t put_page_list(uint8_t *page, const struct kw_scsi_path *path)
{
	for (size_t i = 0; i < KW_COUNT_OF(pages); i++)
		page[4 + i] = pages[i].code;
	return 4 + KW_COUNT_OF(pages);
}

enum kw_scsi_progress kw_scsi_inquiry(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[KW_SCSI_REPLY_MAX] = {0};
	bool wants_page = task->cdb[1] & 0x01;
	uint8_t code = task->cdb[2];

	if (!wants_page && code == 0)
		return kw_scsi_reply(task, reply, put_standard_data(reply, task, path));
	if (wants_page && !path)
		return kw_scsi_fail(task, KW_SENSE_NO_LUN);
	for (size_t i = 0; wants_page && i < KW_COUNT_OF(pages); i++) {
		if (pages[i].code != code)
			continue;
		size_t size = pages[i].put(reply, path);

		reply[1] = code;
		kw_put_be(&reply[2], 2, size - 4);
		return kw_scsi_reply(task, reply, size);
	}
	return kw_scsi_bad_cdb(task, 2, KW_WHOLE_BYTES);
}

/* Capacity */

enum kw_scsi_progress kw_scsi_read_capacity_10(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[8];

	kw_put_be(&reply[0], 4, kw_scsi_capacity(path) - 1);
	kw_put_be(&reply[4], 4, path->block_size);
	return kw_scsi_reply(task, reply, sizeof(reply));
}

enum kw_scsi_progress kw_scsi_read_capacity_16(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[32] = {0};

	kw_put_be(&reply[0], 8, kw_scsi_capacity(path) - 1);
	kw_put_be(&reply[8], 4, path->block_size);
	reply[13] = __builtin_ctz(blocks_per_physical(path));
	reply[14] = path->info->can_unmap << 7 | kw_scsi_unmaps_to_zeros(path) << 6;
	return kw_scsi_reply(task, reply, sizeof(reply));
}

/* Both lists are empty, in whatever format is asked for. */
enum kw_scsi_progress kw_scsi_read_defects(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	bool is_short = kw_scsi_cdb_length(task->cdb[0]) == 10;
	const uint8_t reply[8] = {0, task->cdb[is_short ? 2 : 1] & 0x1f};

	return kw_scsi_reply(task, reply, is_short ? 4 : 8);
}

/* LUNs */

uint32_t kw_scsi_lun_decode(const uint8_t bytes[8])
{
	uint32_t first_level = kw_get_be(bytes, 2);
	bool is_flat = bytes[0] >> 6 == 1;

	if (kw_get_be(&bytes[2], 6) != 0 || (bytes[0] != 0 && !is_flat))
		return KW_SCSI_NO_LUN;
	return first_level & 0x3fff;
}

enum kw_scsi_progress kw_scsi_report_luns(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	struct kw_scsi_nexus *nexus = task->nexus;
	uint8_t reply[8 + 8 * KW_SCSI_MAX_LUNS] = {0};
	bool wants_only_well_known = task->cdb[2] == 1;
	size_t size = 8;

	if (task->cdb[2] > 2)
		return kw_scsi_bad_cdb(task, 2, KW_WHOLE_BYTES);
	for (uint32_t lun = 0; lun < nexus->max_luns && !wants_only_well_known; lun++) {
		if (nexus->paths[lun]) {
			reply[size + 1] = lun;
			size += 8;
		}
	}
	kw_put_be(reply, 4, size - 8);
	kw_scsi_reply(task, reply, size);
	if (task->status == KW_SCSI_GOOD)
		kw_scsi_clear_attention(nexus, KW_ATTENTION_LUNS_CHANGED);
	return KW_SCSI_OVER;
}

/*
 * MODE SENSE and MODE SELECT. A LUN's pages are shared by its nexuses, and are not saved.
 *
 * WCE cannot be changed. A host that cleared it would stop flushing, and not learn that a restart
 * had set it again.
 */
#include "scsi/internal.h"

#define PAGE_SIZE_MAX 20
#define LIST_SIZE_MAX 512
#define CACHING_PAGE 0x08
#define CONTROL_PAGE 0x0a
#define ALL_PAGES 0x3f
#define ALL_SUBPAGES 0xff
#define D_SENSE_BIT 0x04 /* In byte 2 of the control page. */
#define SWP_BIT 0x08	 /* In its byte 4. */

enum page_control {
	CURRENT,
	CHANGEABLE,
	DEFAULT,
	SAVED,
};

/* Their defaults. Each begins with its code, and the length of the rest. */
static const uint8_t pages[][PAGE_SIZE_MAX] = {
	{0x01, 10, 0xc0}, /* Error recovery: bad blocks are the back end's to replace. */
	{CACHING_PAGE, 18},
	/* GLTSD; SIMPLE commands may be reordered; TAS; no limit on being busy. */
	{CONTROL_PAGE, 10, 0x02, 0x10, 0, 0x40, [8] = 0xff, 0xff},
	{0x1c, 10, 0x08}, /* Informational exceptions: none. */
};

static size_t put_page(uint8_t *page, const uint8_t *defaults, const struct kw_scsi_path *path,
		       enum page_control control)
{
	size_t size = 2 + defaults[1];
	uint8_t modes = control == CHANGEABLE ? UINT8_MAX : control == CURRENT ? path->modes : 0;

	memset(page, 0, size);
	memcpy(page, defaults, control == CHANGEABLE ? 2 : size);
	if (page[0] == CACHING_PAGE && control != CHANGEABLE)
		page[2] = path->info->has_write_cache << 2;
	if (page[0] == CONTROL_PAGE) {
		page[2] |= modes & KW_MODE_DESCRIPTOR_SENSE ? D_SENSE_BIT : 0;
		page[4] |= modes & KW_MODE_WRITE_PROTECT ? SWP_BIT : 0;
	}
	return size;
}

/* The header's two lengths have one byte each in the short commands, and two in the long. */
static size_t length_size(const struct kw_scsi_task *task)
{
	return kw_scsi_cdb_length(task->cdb[0]) == 6 ? 1 : 2;
}

/* A block descriptor is the count of blocks in its first half, and ends with their size. */
static size_t put_block_descriptor(uint8_t *descriptor, const struct kw_scsi_path *path,
				   bool is_long)
{
	size_t size = is_long ? 16 : 8;

	kw_put_be(descriptor, size / 2, kw_scsi_capacity(path));
	kw_put_be(&descriptor[size - 4], 4, path->block_size);
	return size;
}

enum kw_scsi_progress kw_scsi_mode_sense(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	uint8_t reply[8 + 16 + sizeof(pages)] = {0};
	enum page_control control = task->cdb[2] >> 6;
	uint8_t code = task->cdb[2] & ALL_PAGES;
	size_t width = length_size(task);
	size_t header_size = 4 * width;
	size_t descriptor_size = 0;

	if (control == SAVED)
		return kw_scsi_fail(task, KW_SENSE_CANNOT_SAVE);
	if (!(task->cdb[1] & 0x08)) { /* DBD */
		bool is_long = width == 2 && task->cdb[1] & 0x10;

		descriptor_size = put_block_descriptor(&reply[header_size], path, is_long);
		if (is_long)
			reply[4] = 0x01;
	}
	size_t size = header_size + descriptor_size;

	for (size_t i = 0; i < KW_COUNT_OF(pages); i++) {
		if (code == ALL_PAGES || code == pages[i][0])
			size += put_page(&reply[size], pages[i], path, control);
	}
	if (size == header_size + descriptor_size)
		return kw_scsi_bad_cdb(task, 2, 5);
	if (task->cdb[3] != 0 && task->cdb[3] != ALL_SUBPAGES)
		return kw_scsi_bad_cdb(task, 3, KW_WHOLE_BYTES);
	kw_put_be(reply, width, size - width);
	reply[width + 1] = kw_scsi_is_protected(path) << 7 | 0x10; /* WP and DPOFUA */
	kw_put_be(&reply[header_size - width], width, descriptor_size);
	return kw_scsi_reply(task, reply, size);
}

/* MODE SELECT */

struct list {
	uint8_t bytes[LIST_SIZE_MAX];
	size_t size;
	size_t offset; /* Of what is yet to be read. */
	bool has_modes;
};

enum kw_scsi_progress kw_scsi_parse_mode_select(struct kw_scsi_task *task,
						struct kw_scsi_path *path)
{
	if (task->length > LIST_SIZE_MAX)
		return kw_scsi_bad_cdb(task, task->command->data.offset, KW_WHOLE_BYTES);
	return KW_SCSI_READY;
}

/* It may only say what is so. A count of 0 keeps the capacity, and all ones ask for the most. */
static enum kw_scsi_progress read_header(struct kw_scsi_task *task, const struct kw_scsi_path *path,
					 struct list *list)
{
	size_t width = length_size(task);
	size_t start = 4 * width;
	uint8_t actual[16] = {0};

	if (list->size < start)
		return kw_scsi_fail(task, KW_SENSE_BAD_LIST_LENGTH);
	size_t size = kw_get_be(&list->bytes[start - width], width);
	const uint8_t *descriptor = &list->bytes[start];

	list->offset = start + size;
	if (size == 0)
		return KW_SCSI_READY;
	if (size != put_block_descriptor(actual, path, width == 2 && list->bytes[4] & 0x01))
		return kw_scsi_bad_list(task, start - width, KW_WHOLE_BYTES);
	if (list->offset > list->size)
		return kw_scsi_fail(task, KW_SENSE_BAD_LIST_LENGTH);
	uint64_t count = kw_get_be(descriptor, size / 2);

	if (count != 0 && count != (size == 8 ? UINT32_MAX : UINT64_MAX) &&
	    count != kw_scsi_capacity(path))
		return kw_scsi_bad_list(task, start, KW_WHOLE_BYTES);
	if (kw_get_be(&descriptor[size - 4], 4) != path->block_size)
		return kw_scsi_bad_list(task, list->offset - (size == 8 ? 3 : 4), KW_WHOLE_BYTES);
	return KW_SCSI_READY;
}

static enum kw_scsi_progress read_page(struct kw_scsi_task *task, const struct kw_scsi_path *path,
				       struct list *list)
{
	const uint8_t *page = &list->bytes[list->offset];
	uint8_t current[PAGE_SIZE_MAX];
	uint8_t changeable[PAGE_SIZE_MAX];
	size_t left = list->size - list->offset;
	size_t row = 0;

	/* The top bit, PS, is reserved here. */
	while (row < KW_COUNT_OF(pages) && pages[row][0] != (page[0] & 0x7f))
		row++;
	if (row == KW_COUNT_OF(pages))
		return kw_scsi_bad_list(task, list->offset, page[0] & 0x40 ? 6 : 5);
	if (left >= 2 && page[1] != pages[row][1])
		return kw_scsi_bad_list(task, list->offset + 1, KW_WHOLE_BYTES);
	size_t size = put_page(current, pages[row], path, CURRENT);

	if (left < size)
		return kw_scsi_fail(task, KW_SENSE_BAD_LIST_LENGTH);
	put_page(changeable, pages[row], path, CHANGEABLE);
	for (size_t i = 2; i < size; i++) {
		uint8_t refused = (page[i] ^ current[i]) & ~changeable[i];

		if (refused)
			return kw_scsi_bad_list(task, list->offset + i, kw_highest_bit(refused));
	}
	if (pages[row][0] == CONTROL_PAGE) {
		list->has_modes = true;
		task->new_modes = (page[2] & D_SENSE_BIT ? KW_MODE_DESCRIPTOR_SENSE : 0) |
				  (page[4] & SWP_BIT ? KW_MODE_WRITE_PROTECT : 0);
	}
	list->offset += size;
	return KW_SCSI_READY;
}

static void set_modes(struct kw_task *step)
{
	struct kw_scsi_task *task = KW_CONTAINER_OF(step, struct kw_scsi_task, step);
	struct kw_scsi_lun *lun = kw_scsi_visited_lun(task);

	if (lun && lun->modes != task->new_modes) {
		lun->modes = task->new_modes;
		kw_scsi_lun_announce(lun, KW_ATTENTION_MODES_CHANGED, task->nexus);
	}
	kw_scsi_return(task);
}

/* A protected medium has all that was written before. */
static enum kw_scsi_progress flush_if_protected(struct kw_scsi_task *task,
						struct kw_scsi_path *path)
{
	return task->new_modes & KW_MODE_WRITE_PROTECT ? kw_scsi_flush(task, path) : KW_SCSI_OVER;
}

enum kw_scsi_progress kw_scsi_mode_select(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	struct list list = {.size = task->length};

	if (list.size == 0)
		return KW_SCSI_OVER;
	kw_scsi_copy_from_buffer(list.bytes, task, 0, list.size);
	if (read_header(task, path, &list) == KW_SCSI_OVER)
		return KW_SCSI_OVER;
	/* Without PF, pages would be in a vendor's format. */
	if (list.offset < list.size && !(task->cdb[1] & 0x10))
		return kw_scsi_bad_cdb(task, 1, 4);
	while (list.offset < list.size) {
		if (read_page(task, path, &list) == KW_SCSI_OVER)
			return KW_SCSI_OVER;
	}
	return list.has_modes ? kw_scsi_visit_control(task, set_modes, flush_if_protected)
			      : KW_SCSI_OVER;
}

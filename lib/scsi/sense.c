/* Sense data in both formats, unit attentions, and what a bdev's status means in SCSI. */
#include "scsi/internal.h"

#define FIXED_SIZE 18
#define DESCRIPTOR_HEADER_SIZE 8

struct sense {
	uint32_t code;
	uint8_t pointer[3]; /* To the bad field, if its first byte is not 0. */
	bool has_information;
	uint32_t information;
};

static size_t encode_fixed(uint8_t *bytes, const struct sense *sense)
{
	bytes[0] = sense->has_information ? 0xf0 : 0x70;
	bytes[2] = sense->code >> 16;
	kw_put_be(&bytes[3], 4, sense->information);
	kw_put_be(&bytes[12], 2, sense->code & 0xffff);
	memcpy(&bytes[15], sense->pointer, sizeof(sense->pointer));
	return FIXED_SIZE;
}

static size_t encode_descriptors(uint8_t *bytes, const struct sense *sense)
{
	uint8_t *end = bytes + DESCRIPTOR_HEADER_SIZE;

	bytes[0] = 0x72;
	kw_put_be(&bytes[1], 3, sense->code);
	if (sense->has_information) {
		end[1] = 10;
		end[2] = 0x80; /* VALID */
		kw_put_be(&end[4], 8, sense->information);
		end += 12;
	}
	if (sense->pointer[0]) {
		end[0] = 2;
		end[1] = 6;
		memcpy(&end[4], sense->pointer, sizeof(sense->pointer));
		end += 8;
	}
	return end - bytes;
}

static size_t encode(uint8_t bytes[KW_SCSI_SENSE_SIZE], const struct sense *sense,
		     bool has_descriptors)
{
	memset(bytes, 0, KW_SCSI_SENSE_SIZE);
	size_t size = (has_descriptors ? encode_descriptors : encode_fixed)(bytes, sense);

	bytes[7] = size - 8;
	return size;
}

enum kw_scsi_progress kw_scsi_refuse(struct kw_scsi_task *task, enum kw_scsi_status status)
{
	task->status = status;
	task->length = 0;
	task->transferred = 0;
	return KW_SCSI_OVER;
}

static enum kw_scsi_progress fail(struct kw_scsi_task *task, const struct sense *sense)
{
	task->sense_length = encode(task->sense, sense, task->has_descriptor_sense);
	return kw_scsi_refuse(task, KW_SCSI_CHECK_CONDITION);
}

enum kw_scsi_progress kw_scsi_fail(struct kw_scsi_task *task, enum kw_sense_code code)
{
	return fail(task, &(struct sense){.code = code});
}

void kw_scsi_fail_delivery(struct kw_scsi_task *task)
{
	kw_scsi_fail(task, KW_SENSE_PROTOCOL_CRC_ERROR);
}

static enum kw_scsi_progress fail_at(struct kw_scsi_task *task, enum kw_sense_code code,
				     unsigned int byte, int bit)
{
	struct sense sense = {.code = code};

	sense.pointer[0] = code == KW_SENSE_BAD_CDB_FIELD ? 0xc0 : 0x80; /* SKSV and C/D */
	if (bit != KW_WHOLE_BYTES)
		sense.pointer[0] |= 0x08 | bit;
	kw_put_be(&sense.pointer[1], 2, byte);
	return fail(task, &sense);
}

enum kw_scsi_progress kw_scsi_bad_cdb(struct kw_scsi_task *task, unsigned int byte, int bit)
{
	return fail_at(task, KW_SENSE_BAD_CDB_FIELD, byte, bit);
}

enum kw_scsi_progress kw_scsi_bad_list(struct kw_scsi_task *task, unsigned int byte, int bit)
{
	return fail_at(task, KW_SENSE_BAD_LIST_FIELD, byte, bit);
}

/* Failed I/O */

static enum kw_sense_code translate(kw_status code, enum kw_io_type type)
{
	switch (code) {
	case NVME_SC_INVALID_OPCODE:
		/*
		 * Hosts stop using a command that gets this. That is right for UNMAP, but Linux
		 * would fall back to WRITE (6), and then fail its own FUA writes.
		 */
		return type == KW_IO_UNMAP ? KW_SENSE_BAD_OPCODE : KW_SENSE_INTERNAL_FAILURE;
	case NVME_SC_LBA_RANGE:
		return KW_SENSE_OUT_OF_RANGE;
	case NVME_SC_NS_WRITE_PROTECTED:
	case KW_STATUS_SPECIFIC(NVME_SC_READ_ONLY):
		return KW_SENSE_WRITE_PROTECTED;
	case NVME_SC_CAP_EXCEEDED:
		return KW_SENSE_NO_SPACE;
	case KW_STATUS_MEDIA(NVME_SC_ACCESS_DENIED):
		return KW_SENSE_ACCESS_DENIED;
	case NVME_SC_NS_NOT_READY:
		return KW_SENSE_BECOMING_READY;
	case KW_STATUS_CANCELLED:
	case NVME_SC_ABORT_REQ:
	case NVME_SC_CMD_INTERRUPTED:
		return KW_SENSE_ABORTED;
	case NVME_SC_TRAN_TPORT_ERROR:
		return KW_SENSE_COMMUNICATION_FAILURE;
	default:
		break;
	}
	if (code >> NVME_SCT_SHIFT == NVME_SCT_PATH)
		return KW_SENSE_COMMUNICATION_FAILURE;
	if (code >> NVME_SCT_SHIFT != NVME_SCT_MEDIA)
		return KW_SENSE_INTERNAL_FAILURE;
	if (type == KW_IO_READ || type == KW_IO_COMPARE ||
	    code == KW_STATUS_MEDIA(NVME_SC_READ_ERROR))
		return KW_SENSE_READ_ERROR;
	return KW_SENSE_WRITE_ERROR;
}

static enum kw_scsi_progress fail_comparison(struct kw_scsi_task *task)
{
	uint32_t length = task->length;

	/* The offset is into the buffer, which VERIFY may have compared over and over. */
	fail(task, &(struct sense){
			   .code = KW_SENSE_MISCOMPARE,
			   .has_information = true,
			   .information = length ? task->io.equal_bytes % length : 0,
		   });
	task->length = length;
	task->transferred = KW_MIN(length, task->buffer_size);
	return KW_SCSI_OVER;
}

/* A medium error names no block: hosts would take those before it for done. */
enum kw_scsi_progress kw_scsi_fail_io(struct kw_scsi_task *task, kw_status status)
{
	kw_status code = kw_status_code(status);
	bool compares = task->io.type == KW_IO_COMPARE || task->io.type == KW_IO_COMPARE_AND_WRITE;

	if (code == KW_STATUS_MISCOMPARE && compares)
		return fail_comparison(task);
	if (code == NVME_SC_RESERVATION_CONFLICT)
		return kw_scsi_refuse(task, KW_SCSI_RESERVATION_CONFLICT);
	return kw_scsi_fail(task, translate(code, task->io.type));
}

/* Unit attentions */

void kw_scsi_clear_attention(struct kw_scsi_nexus *nexus, enum kw_scsi_attention attention)
{
	for (uint32_t lun = 0; lun < nexus->max_luns; lun++) {
		if (nexus->paths[lun])
			nexus->paths[lun]->attentions &= ~attention;
	}
}

static uint32_t first_attention(const struct kw_scsi_path *path)
{
	static const uint32_t codes[] = {0x062900, 0x062903, 0x062907, 0x062f00, 0x062a01,
					 0x062a09, 0x063f0e, 0x062a03, 0x062a04, 0x062a05};

	return path->attentions ? codes[__builtin_ctz(path->attentions)] : KW_SENSE_NONE;
}

static void drop_first_attention(struct kw_scsi_path *path)
{
	/* That one concerns the whole device, so one LUN reports it for all. */
	if ((path->attentions & -path->attentions) == KW_ATTENTION_LUNS_CHANGED)
		kw_scsi_clear_attention(path->nexus, KW_ATTENTION_LUNS_CHANGED);
	else
		path->attentions &= path->attentions - 1;
}

enum kw_scsi_progress kw_scsi_report_attention(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	struct sense sense = {.code = first_attention(path)};

	/* After these the initiator cannot know D_SENSE, so the format is always fixed. */
	if (sense.code >> 8 == 0x0629 || sense.code == 0x062a01)
		task->has_descriptor_sense = false;
	drop_first_attention(path);
	return fail(task, &sense);
}

/* Every failure carries its own sense, so only attentions are left to ask for. */
enum kw_scsi_progress kw_scsi_request_sense(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	struct sense sense = {.code = path ? first_attention(path) : KW_SENSE_NO_LUN};
	uint8_t reply[KW_SCSI_SENSE_SIZE];

	kw_scsi_reply(task, reply, encode(reply, &sense, task->cdb[1] & 0x01));
	if (path && task->status == KW_SCSI_GOOD)
		drop_first_attention(path);
	return KW_SCSI_OVER;
}

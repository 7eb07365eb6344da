/* PERSISTENT RESERVE IN, which visits control code for its unit. */
#include "scsi/internal.h"

#define HEADER_SIZE 8
#define STATUS_SIZE 24
#define TRANSPORT_ID_MIN 24
#define TRANSPORT_ID_MAX (4 + KW_SCSI_NAME_MAX + 1)

enum in_action {
	READ_KEYS,
	READ_RESERVATION,
	REPORT_CAPABILITIES,
	READ_FULL_STATUS,
};

const uint8_t kw_scsi_type_codes[KW_RESERVATION_TYPES] = {0, 1, 3, 5, 6, 7, 8};

/* Each function fills in what follows the header, and gives its size. */

static size_t put_keys(uint8_t *data, const struct kw_reservation *state)
{
	for (size_t i = 0; i < state->count; i++)
		kw_put_be(&data[8 * i], 8, state->registrants[i].key);
	return (size_t)8 * state->count;
}

static size_t put_reservation(uint8_t *data, const struct kw_reservation *state)
{
	if (state->type == KW_NOT_RESERVED)
		return 0;
	if (kw_reservation_has_one_holder(state))
		kw_put_be(data, 8, kw_reservation_find(state, &state->holder)->key);
	data[13] = kw_scsi_type_codes[state->type];
	return 16;
}

static size_t put_transport_id(uint8_t *data, const struct kw_registrant_name *name)
{
	if (!name->initiator[0]) {
		data[0] = 0x0f; /* No specific protocol. */
		return TRANSPORT_ID_MIN;
	}
	size_t length = strlen(name->initiator) + 1;
	size_t size = KW_MAX(4 + kw_round_up(length, 4), TRANSPORT_ID_MIN);

	data[0] = 0x45; /* An iSCSI name with its session's identifier. */
	kw_put_be(&data[2], 2, size - 4);
	memcpy(&data[4], name->initiator, length);
	return size;
}

static size_t put_full_status(uint8_t *data, const struct kw_scsi_unit *unit)
{
	const struct kw_reservation *state = &unit->state;
	uint8_t *end = data;

	for (size_t i = 0; i < state->count; i++) {
		const struct kw_registrant *registrant = &state->registrants[i];
		const struct kw_registrant_name *name = &unit->names[i];
		size_t id_size = put_transport_id(&end[STATUS_SIZE], name);

		kw_put_be(end, 8, registrant->key);
		end[12] = name->has_all_ports << 1;
		if (kw_reservation_is_held_by(state, &registrant->id)) {
			end[12] |= 0x01;
			end[13] = kw_scsi_type_codes[state->type];
		}
		kw_put_be(&end[18], 2, name->port);
		kw_put_be(&end[20], 4, id_size);
		end += STATUS_SIZE + id_size;
	}
	return end - data;
}

static size_t put_report(uint8_t *reply, const struct kw_scsi_unit *unit, enum in_action action)
{
	/* CRH and ATP_C; TMV, and commands that only ask pass Write Exclusive; all six types. */
	static const uint8_t capabilities[] = {0, 8, 0x14, 0xb0, 0xea, 0x01, 0, 0};
	uint8_t *data = &reply[HEADER_SIZE];
	size_t size;

	switch (action) {
	case READ_KEYS:
		size = put_keys(data, &unit->state);
		break;
	case READ_RESERVATION:
		size = put_reservation(data, &unit->state);
		break;
	case READ_FULL_STATUS:
		size = put_full_status(data, unit);
		break;
	default:
		memcpy(reply, capabilities, sizeof(capabilities));
		reply[2] |= unit->file != NULL;	  /* PTPL_C */
		reply[3] |= unit->state.persists; /* PTPL_A */
		return sizeof(capabilities);
	}
	kw_put_be(&reply[0], 4, unit->state.generation);
	kw_put_be(&reply[4], 4, size);
	return HEADER_SIZE + size;
}

struct report {
	struct kw_scsi_task *task;
	size_t size;
	uint8_t bytes[HEADER_SIZE + KW_MAX_REGISTRANTS * (STATUS_SIZE + TRANSPORT_ID_MAX)];
};

/* Only the task's own reactor may touch its buffer. */
static void deliver(void *arg)
{
	const struct report *report = arg;

	kw_scsi_reply(report->task, report->bytes, report->size);
}

static void visit_to_report(struct kw_task *step)
{
	struct report report = {.task = KW_CONTAINER_OF(step, struct kw_scsi_task, step)};
	const struct kw_scsi_lun *lun = kw_scsi_visited_lun(report.task);

	/* RESERVE forbids it to all. */
	if (lun && lun->unit->reserver) {
		kw_scsi_refuse(report.task, KW_SCSI_RESERVATION_CONFLICT);
	} else if (lun) {
		report.size = put_report(report.bytes, lun->unit,
					 report.task->cdb[1] & KW_SCSI_ACTION_BITS);
		kw_reactor_call(report.task->nexus->reactor, deliver, &report);
	}
	kw_scsi_return(report.task);
}

/* The full status can be longer than other replies. */
enum kw_scsi_progress kw_scsi_parse_reserve_in(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	task->length = kw_get_be(&task->cdb[7], 2);
	return KW_SCSI_READY;
}

enum kw_scsi_progress kw_scsi_reserve_in(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	return kw_scsi_visit_control(task, visit_to_report, kw_scsi_end);
}

/* What virtio-scsi's queues carry: commands, task management and events. */
#include "vhost/scsi.h"

#include <endian.h>
#include <linux/virtio_scsi.h>
#include <string.h>

#define FIRST_ADDRESS_BYTE 1
#define OPCODE_INQUIRY 0x12
#define OPCODE_REPORT_LUNS 0xa0
#define INQUIRY_EVPD 0x01
#define CAPACITY_DATA_HAS_CHANGED (0x2a | 0x09 << 8)
#define TMF_RETRY_US 1000

#define RESPONSE_SIZE ((uint32_t)sizeof(struct virtio_scsi_cmd_resp))
#define SENSE_OFFSET ((uint32_t)offsetof(struct virtio_scsi_cmd_resp, sense))

static struct kw_vscsi_session *session_of(const struct kw_vscsi_request *request)
{
	return KW_CONTAINER_OF(request->core.session, struct kw_vscsi_session, core);
}

/* Answers */

/* Takes room for an answer off the writable buffers, and leaves the data. */
static inline bool reserve_reply(struct kw_vscsi_request *request, uint32_t length)
{
	struct kw_vhost_buffers *writable = &request->core.chain.writable;
	struct iovec *segment = writable->iov;
	uint32_t left = length;

	if (kw_unlikely(writable->length < length)) {
		kw_vhost_reject(&request->core, "a SCSI request has no room for its answer");
		return false;
	}
	while (kw_unlikely(segment->iov_len < left))
		left -= (uint32_t)segment++->iov_len;
	request->reply = (struct kw_vscsi_reply){writable->iov, length - left, segment->iov_base};
	if (kw_likely(segment->iov_len == left)) {
		segment++;
	} else {
		segment->iov_base = (char *)segment->iov_base + left;
		segment->iov_len -= left;
	}
	writable->count -= (uint32_t)(segment - writable->iov);
	writable->iov = segment;
	writable->length -= length;
	return true;
}

static void write_reply(const struct kw_vscsi_reply *reply, const void *answer, uint32_t length)
{
	uint32_t head_length = KW_MIN(length, reply->head_length);

	kw_iov_scatter(&(struct kw_iov_cursor){.iov = reply->head}, answer, head_length);
	memcpy(reply->tail, (const char *)answer + head_length, length - head_length);
}

static void answer(struct kw_vscsi_request *request, const void *bytes, uint32_t length)
{
	write_reply(&request->reply, bytes, length);
	kw_vhost_complete(&request->core, length);
}

/* Commands */

static void refuse_command(struct kw_vscsi_request *request, uint8_t response, uint32_t residual)
{
	const struct virtio_scsi_cmd_resp refusal = {
		.resid = htole32(residual),
		.response = response,
	};

	answer(request, &refusal, RESPONSE_SIZE);
}

static __attribute__((noinline)) void write_response(const struct kw_vscsi_request *request)
{
	static const uint8_t responses[] = {
		[KW_SCSI_COMPLETED] = VIRTIO_SCSI_S_OK,
		[KW_SCSI_ABORTED] = VIRTIO_SCSI_S_ABORTED,
		[KW_SCSI_RESET] = VIRTIO_SCSI_S_RESET,
		[KW_SCSI_OVERRUN] = VIRTIO_SCSI_S_OVERRUN,
	};
	const struct kw_scsi_task *task = &request->task;
	struct virtio_scsi_cmd_resp response = {
		.resid = htole32(task->buffer_size - task->transferred),
		.response = responses[task->outcome],
	};

	if (task->outcome == KW_SCSI_COMPLETED && task->status != KW_SCSI_GOOD) {
		response.status = task->status;
		response.sense_len = htole32(task->sense_length);
		memcpy(response.sense, task->sense, task->sense_length);
	}
	write_reply(&request->reply, &response, RESPONSE_SIZE);
}

static inline void finish_command(struct kw_scsi_task *task)
{
	struct kw_vscsi_request *request = KW_CONTAINER_OF(task, struct kw_vscsi_request, task);
	uint32_t data_in = task->buffer_direction == KW_SCSI_DATA_IN ? task->transferred : 0;

	/* Complete success is all zeros. Leaving the sense alone spares the guest a cache line. */
	if (kw_likely(task->status == KW_SCSI_GOOD && task->transferred == task->buffer_size &&
		      request->reply.head_length == 0))
		memset(request->reply.tail, 0, SENSE_OFFSET);
	else
		write_response(request);
	kw_vhost_complete(&request->core, RESPONSE_SIZE + data_in);
}

/* KW_VSCSI_TARGETS if the address names none. That includes the REPORT LUNS well-known unit. */
static inline unsigned int target_in(const uint8_t address[8])
{
	if (kw_unlikely(address[0] != FIRST_ADDRESS_BYTE || address[1] >= KW_VSCSI_TARGETS))
		return KW_VSCSI_TARGETS;
	return address[1];
}

static inline uint32_t lun_in(const uint8_t address[8])
{
	uint8_t lun[8] = {0};
	uint64_t bytes;

	/* Linux and SeaBIOS write LUN 0 in the flat form, and SPDK in the peripheral one. */
	memcpy(&bytes, address, sizeof(bytes));
	if (kw_likely((le64toh(bytes) >> 16 & ~UINT64_C(0x40)) == 0))
		return 0;
	memcpy(lun, address + 2, 6);
	return kw_scsi_lun_decode(lun);
}

static inline bool is_present(const struct kw_vscsi_session *session, unsigned int target)
{
	return target < KW_VSCSI_TARGETS && session->presence[target] == KW_VSCSI_PRESENT;
}

static bool has_feature(const struct kw_vscsi_session *session, unsigned int bit)
{
	return session->core.features >> bit & 1;
}

/*
 * A replaced disk answers only a scan, and is present once it has said what it is. A guest that has
 * yet to hear of the removal would take it for the old disk, so it must wait for that event.
 */
static bool admits_scan(struct kw_vscsi_session *session, unsigned int target, const uint8_t *cdb)
{
	uint8_t *owed_removals = &session->owed_events[KW_VSCSI_EVENT_REMOVED];

	if (target == KW_VSCSI_TARGETS || session->presence[target] != KW_VSCSI_REPLACED ||
	    (*owed_removals >> target & 1 && has_feature(session, VIRTIO_SCSI_F_HOTPLUG)))
		return false;
	if (cdb[0] == OPCODE_INQUIRY && !(cdb[1] & INQUIRY_EVPD)) {
		session->presence[target] = KW_VSCSI_PRESENT;
		/* This is firmware, so the driver that was owed the event has gone. */
		*owed_removals &= ~(1U << target);
	}
	return cdb[0] == OPCODE_INQUIRY || cdb[0] == OPCODE_REPORT_LUNS;
}

static inline void submit_command(struct kw_vscsi_request *request)
{
	struct kw_vscsi_session *session = session_of(request);
	struct kw_vhost_chain *chain = &request->core.chain;
	struct kw_scsi_task *task = &request->task;
	struct virtio_scsi_cmd_req header;

	if (!reserve_reply(request, RESPONSE_SIZE))
		return;
	/* Data in both directions needs VIRTIO_SCSI_F_INOUT, which no disk command uses. */
	if (kw_unlikely(!kw_vhost_take_header(&chain->readable, &header, sizeof(header)) ||
			(chain->readable.length > 0 && chain->writable.length > 0))) {
		refuse_command(request, VIRTIO_SCSI_S_FAILURE, chain->writable.length);
		return;
	}

	bool is_out = chain->readable.length > 0;
	const struct kw_vhost_buffers *data = is_out ? &chain->readable : &chain->writable;
	unsigned int target = target_in(header.lun);

	if (kw_unlikely(!is_present(session, target)) &&
	    !admits_scan(session, target, header.cdb)) {
		refuse_command(request, VIRTIO_SCSI_S_BAD_TARGET, data->length);
		return;
	}
	task->nexus = session->nexuses[target];
	task->done = finish_command;
	task->flow = request->core.queue;
	task->tag = header.tag;
	memcpy(task->cdb, header.cdb, sizeof(task->cdb));
	task->lun = lun_in(header.lun);
	task->buffer_size = data->length;
	task->iov = data->iov;
	task->iov_count = (uint16_t)data->count;
	task->buffer_direction = is_out ? KW_SCSI_DATA_OUT : KW_SCSI_DATA_IN;
	if (kw_scsi_submit(task) == KW_SCSI_OVER)
		finish_command(task);
}

void kw_vscsi_prefetch(const struct kw_vhost_request *core)
{
	const struct kw_vscsi_session *session =
		KW_CONTAINER_OF(core->session, struct kw_vscsi_session, core);
	const struct kw_vhost_buffers *readable = &core->chain.readable;

	/* A read sends nothing but its header. */
	if (readable->count != 1 || readable->length != sizeof(struct virtio_scsi_cmd_req))
		return;

	const struct virtio_scsi_cmd_req *header = readable->iov->iov_base;
	unsigned int target = *(const volatile uint8_t *)&header->lun[1];

	if (target < KW_VSCSI_TARGETS)
		kw_scsi_prefetch(session->nexuses[target], 0, header->cdb);
}

/* The control queue */

static void answer_tmf(struct kw_vscsi_request *request, uint8_t response)
{
	answer(request, &response, sizeof(response));
}

static void finish_tmf(struct kw_scsi_tmf *tmf)
{
	static const uint8_t responses[] = {
		[KW_SCSI_FUNCTION_COMPLETE] = VIRTIO_SCSI_S_OK,
		[KW_SCSI_FUNCTION_SUCCEEDED] = VIRTIO_SCSI_S_FUNCTION_SUCCEEDED,
		[KW_SCSI_INCORRECT_LUN] = VIRTIO_SCSI_S_INCORRECT_LUN,
	};
	struct kw_vscsi_request *request = KW_CONTAINER_OF(tmf, struct kw_vscsi_request, tmf);

	/* Linux frees the commands once it sees this answer, so it must have seen theirs. */
	kw_vhost_show_answers(request->core.session);
	if (tmf->found_task || is_present(session_of(request), request->target))
		answer_tmf(request, responses[tmf->response]);
	else
		answer_tmf(request, VIRTIO_SCSI_S_BAD_TARGET);
}

static bool find_function(uint32_t subtype, enum kw_scsi_function *function)
{
	static const enum kw_scsi_function functions[] = {
		[VIRTIO_SCSI_T_TMF_ABORT_TASK] = KW_SCSI_ABORT_TASK,
		[VIRTIO_SCSI_T_TMF_ABORT_TASK_SET] = KW_SCSI_ABORT_TASK_SET,
		[VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET] = KW_SCSI_CLEAR_TASK_SET,
		[VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET] = KW_SCSI_NEXUS_RESET,
		[VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET] = KW_SCSI_LUN_RESET,
		[VIRTIO_SCSI_T_TMF_QUERY_TASK] = KW_SCSI_QUERY_TASK,
		[VIRTIO_SCSI_T_TMF_QUERY_TASK_SET] = KW_SCSI_QUERY_TASK_SET,
	};

	if (subtype >= KW_COUNT_OF(functions) || subtype == VIRTIO_SCSI_T_TMF_CLEAR_ACA)
		return false;
	*function = functions[subtype];
	return true;
}

/* Reads what follows the type, which has been taken already. */
static bool take_control_header(struct kw_vscsi_request *request, void *header, uint32_t size)
{
	return kw_vhost_take_header(&request->core.chain.readable,
				    (char *)header + sizeof(__virtio32), size - sizeof(__virtio32));
}

/*
 * The function applies to every command sent before it, also one still in its ring. After a pause
 * or a restart that ring starts later than the control queue, so the function waits for it.
 */
static void start_tmf(struct kw_timer *retry)
{
	struct kw_vscsi_request *request = KW_CONTAINER_OF(retry, struct kw_vscsi_request, retry);
	struct kw_vhost_session *session = request->core.session;

	if (session->is_closing) {
		answer_tmf(request, VIRTIO_SCSI_S_FAILURE);
	} else if (kw_now() < session->starting_until_ticks) {
		kw_timer_start(retry, kw_ticks_from_us(TMF_RETRY_US));
	} else {
		kw_vhost_catch_up(session, KW_VSCSI_FIRST_REQUEST_QUEUE);
		if (kw_scsi_manage(&request->tmf) == KW_SCSI_OVER)
			finish_tmf(&request->tmf);
	}
}

static void manage_tasks(struct kw_vscsi_request *request)
{
	struct kw_scsi_tmf *tmf = &request->tmf;
	struct virtio_scsi_ctrl_tmf_req header;

	if (!reserve_reply(request, sizeof(struct virtio_scsi_ctrl_tmf_resp)))
		return;
	if (!take_control_header(request, &header, sizeof(header))) {
		answer_tmf(request, VIRTIO_SCSI_S_FAILURE);
		return;
	}
	request->target = target_in(header.lun);
	if (request->target == KW_VSCSI_TARGETS) {
		answer_tmf(request, VIRTIO_SCSI_S_BAD_TARGET);
		return;
	}
	/* Even a disk that is gone may hold commands, and with them the guest's buffers. */
	*tmf = (struct kw_scsi_tmf){
		.nexus = session_of(request)->nexuses[request->target],
		.done = finish_tmf,
		.lun = lun_in(header.lun),
		.tag = header.tag,
	};
	request->retry = (struct kw_timer){.expired = start_tmf};
	if (find_function(le32toh(header.subtype), &tmf->function))
		start_tmf(&request->retry);
	else
		answer_tmf(request, VIRTIO_SCSI_S_FUNCTION_REJECTED);
}

/* These notifications are those of optical drives, so a disk offers none. */
static void answer_subscription(struct kw_vscsi_request *request)
{
	struct virtio_scsi_ctrl_an_resp response = {.response = VIRTIO_SCSI_S_OK};
	struct virtio_scsi_ctrl_an_req header;

	if (!reserve_reply(request, sizeof(response)))
		return;
	if (!take_control_header(request, &header, sizeof(header)))
		response.response = VIRTIO_SCSI_S_FAILURE;
	else if (!is_present(session_of(request), target_in(header.lun)))
		response.response = VIRTIO_SCSI_S_BAD_TARGET;
	answer(request, &response, sizeof(response));
}

static __attribute__((noinline)) void submit_control(struct kw_vscsi_request *request)
{
	uint32_t type = UINT32_MAX;

	kw_vhost_take_header(&request->core.chain.readable, &type, sizeof(type));
	switch (le32toh(type)) {
	case VIRTIO_SCSI_T_TMF:
		manage_tasks(request);
		break;
	case VIRTIO_SCSI_T_AN_QUERY:
	case VIRTIO_SCSI_T_AN_SUBSCRIBE:
		answer_subscription(request);
		break;
	default:
		/* The type says where the response goes, so there is no place for one. */
		kw_vhost_complete(&request->core, 0);
	}
}

void kw_vscsi_submit(struct kw_vhost_request *core)
{
	struct kw_vscsi_request *request = KW_CONTAINER_OF(core, struct kw_vscsi_request, core);

	if (kw_likely(core->queue_index >= KW_VSCSI_FIRST_REQUEST_QUEUE))
		submit_command(request);
	else
		submit_control(request);
}

/*
 * Events. They wait for buffers, and the events-missed flag is never used: Linux answers that with
 * a scan, which notices neither a new size nor another disk under an old number.
 */

/* False if it must wait for a buffer. */
static bool send_event(struct kw_vscsi_session *session, unsigned int target,
		       enum kw_vscsi_event kind)
{
	static const uint32_t reasons[] = {
		[KW_VSCSI_EVENT_REMOVED] = VIRTIO_SCSI_EVT_RESET_REMOVED,
		[KW_VSCSI_EVENT_RESCAN] = VIRTIO_SCSI_EVT_RESET_RESCAN,
		[KW_VSCSI_EVENT_RESIZED] = CAPACITY_DATA_HAS_CHANGED,
	};
	bool is_resize = kind == KW_VSCSI_EVENT_RESIZED;

	if (!has_feature(session, is_resize ? VIRTIO_SCSI_F_CHANGE : VIRTIO_SCSI_F_HOTPLUG))
		return true;

	struct kw_vhost_request *core = kw_vhost_take(&session->core, KW_VSCSI_EVENT_QUEUE);

	if (!core)
		return false;

	struct kw_vscsi_request *request = KW_CONTAINER_OF(core, struct kw_vscsi_request, core);
	/* Linux wants the LUN without the flat bit. */
	const struct virtio_scsi_event event = {
		.event = htole32(is_resize ? VIRTIO_SCSI_T_PARAM_CHANGE
					   : VIRTIO_SCSI_T_TRANSPORT_RESET),
		.lun = {FIRST_ADDRESS_BYTE, (uint8_t)target},
		.reason = htole32(reasons[kind]),
	};

	if (!reserve_reply(request, sizeof(event)))
		return false;
	answer(request, &event, sizeof(event));
	return true;
}

void kw_vscsi_send_events(struct kw_vhost_session *core, uint32_t queue_index)
{
	struct kw_vscsi_session *session = KW_CONTAINER_OF(core, struct kw_vscsi_session, core);

	for (unsigned int kind = 0; kind < KW_VSCSI_EVENT_KINDS; kind++) {
		for (uint8_t *owed = &session->owed_events[kind]; *owed; *owed &= *owed - 1) {
			if (!send_event(session, (unsigned int)__builtin_ctz(*owed), kind))
				return;
		}
	}
}

void kw_vscsi_apply_change(struct kw_vscsi_session *session, unsigned int target,
			   enum kw_vscsi_change change)
{
	uint8_t *presence = &session->presence[target];
	uint8_t *owed = session->owed_events;
	uint8_t bit = 1U << target;

	if (change == KW_VSCSI_DISK_RESIZED) {
		owed[KW_VSCSI_EVENT_RESIZED] |= bit;
	} else if (change == KW_VSCSI_DISK_REMOVED) {
		*presence =
			*presence == KW_VSCSI_REPLACED ? KW_VSCSI_REPLACEMENT_GONE : KW_VSCSI_GONE;
		owed[KW_VSCSI_EVENT_REMOVED] |= bit;
		owed[KW_VSCSI_EVENT_RESCAN] &= ~bit;
		owed[KW_VSCSI_EVENT_RESIZED] &= ~bit;
	} else if (*presence == KW_VSCSI_NEVER_SEEN ||
		   (*presence == KW_VSCSI_GONE && change == KW_VSCSI_DISK_RETURNED)) {
		*presence = KW_VSCSI_PRESENT;
		owed[KW_VSCSI_EVENT_RESCAN] |= bit;
		/* A guest that never heard it go keeps the disk, which may have grown meanwhile. */
		owed[KW_VSCSI_EVENT_RESIZED] |= owed[KW_VSCSI_EVENT_REMOVED] & bit;
		owed[KW_VSCSI_EVENT_REMOVED] &= ~bit;
	} else {
		*presence = KW_VSCSI_REPLACED;
		owed[KW_VSCSI_EVENT_RESCAN] |= bit;
	}
	kw_vscsi_send_events(&session->core, KW_VSCSI_EVENT_QUEUE);
}

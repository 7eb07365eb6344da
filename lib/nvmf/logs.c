/* Get Log Page. A host may read any part of a log, and gets zeros past its end. */
#include "nvmf/access.h"
#include "nvmf/reservations.h"

#include <string.h>

#define RETAIN_EVENT_BIT (1U << 15)
#define OFFSET_IS_INDEX_BIT (1U << 23)
#define SPARE_THRESHOLD_PERCENT 10
#define SMART_UNIT_BYTES 512000

void kw_log_window_put(const struct kw_log_window *window, uint64_t at, const void *bytes,
		       size_t length)
{
	/* The offset is the host's, so nothing may be added to it before this. */
	if (window->offset >= at + length)
		return;
	uint64_t start = KW_MAX(at, window->offset);
	uint64_t end = KW_MIN(at + length, window->offset + window->length);

	if (start < end)
		memcpy(window->data + (start - window->offset), (const char *)bytes + (start - at),
		       end - start);
}

static uint64_t put_whole(const struct kw_log_window *window, const void *log, size_t size)
{
	kw_log_window_put(window, 0, log, size);
	return size;
}

static void put_counter(uint8_t field[16], const kw_counter *counter, uint64_t unit)
{
	uint64_t value = kw_round_up(kw_counter_get(counter), unit) / unit;

	memcpy(field, &value, sizeof(value));
}

static uint64_t smart_log(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_log_window *window)
{
	struct kw_traffic traffic = {0};
	struct nvme_smart_log log = {
		.temperature = {KW_NOMINAL_KELVIN & 0xff, KW_NOMINAL_KELVIN >> 8},
		.avail_spare = 100,
		.spare_thresh = SPARE_THRESHOLD_PERCENT,
	};

	if (kw_temperature_is_out_of_range(&ctrlr->features))
		log.critical_warning = NVME_SMART_CRIT_TEMPERATURE;
	kw_ctrlr_traffic(ctrlr, &traffic);
	put_counter(log.data_units_read, &traffic.bytes_read, SMART_UNIT_BYTES);
	put_counter(log.data_units_written, &traffic.bytes_written, SMART_UNIT_BYTES);
	put_counter(log.host_reads, &traffic.reads, 1);
	put_counter(log.host_writes, &traffic.writes, 1);
	return put_whole(window, &log, sizeof(log));
}

static uint64_t firmware_log(const struct kw_log_window *window)
{
	struct nvme_firmware_slot log = {.afi = 1};

	kw_pad_text(log.frs[0], sizeof(log.frs[0]), KW_VERSION);
	return put_whole(window, &log, sizeof(log));
}

static uint64_t changed_namespaces_log(const struct kw_nvmf_ctrlr *ctrlr,
				       const struct kw_log_window *window)
{
	struct nvme_ns_list log = {0};
	size_t count = 0;

	for (uint32_t nsid = 1; nsid <= ctrlr->subsystem->options.max_namespaces; nsid++) {
		if (!ctrlr->changed_namespaces[nsid - 1])
			continue;
		if (count == KW_COUNT_OF(log.ns)) {
			log = (struct nvme_ns_list){.ns[0] = NVME_NSID_ALL};
			break;
		}
		log.ns[count++] = nsid;
	}
	return put_whole(window, &log, sizeof(log));
}

static uint32_t effects_of(const struct kw_command *command, uint16_t offered)
{
	if (!command || command->optional & ~offered)
		return 0;
	return NVME_CMD_EFFECTS_CSUPP | (command->changes_blocks ? NVME_CMD_EFFECTS_LBCC : 0);
}

static uint64_t effects_log(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_log_window *window)
{
	struct nvme_cmd_effects_log log = {0};
	uint16_t offered = kw_optional_commands(ctrlr);

	for (unsigned int opcode = 0; opcode < KW_COUNT_OF(log.acs); opcode++) {
		log.acs[opcode] = effects_of(kw_admin_command(opcode), offered);
		log.iocs[opcode] = effects_of(kw_io_command(ctrlr->transport, opcode), offered);
	}
	return put_whole(window, &log, sizeof(log));
}

/* Returns the size of the whole log, or 0 if the controller has no such log. */
static uint64_t read_log(const struct kw_nvmf_queue *queue, uint8_t log_id,
			 const struct kw_log_window *window)
{
	if (kw_is_discovery(queue->subsystem))
		return log_id == NVME_LOG_LID_DISCOVER ? kw_discovery_log(queue, window) : 0;
	switch (log_id) {
	case NVME_LOG_LID_ERROR:
		/* No completion refers the host to this log, so its one entry stays empty. */
		return sizeof(struct nvme_error_log_page);
	case NVME_LOG_LID_SMART:
		return smart_log(queue->ctrlr, window);
	case NVME_LOG_LID_FW_SLOT:
		return firmware_log(window);
	case NVME_LOG_LID_CHANGED_NS:
		return changed_namespaces_log(queue->ctrlr, window);
	case NVME_LOG_LID_ANA:
		return kw_ana_log(queue->ctrlr, window);
	case NVME_LOG_LID_RESERVATION:
		return kw_notices_log(queue->ctrlr, window);
	case NVME_LOG_LID_CMD_EFFECTS:
		return effects_log(queue->ctrlr, window);
	default:
		return 0;
	}
}

static uint64_t length_of(const struct kw_nvme_cmd *cmd)
{
	return ((uint64_t)(cmd->cdw11 << 16 | cmd->cdw10 >> 16) + 1) * 4;
}

static kw_status get_log(struct kw_req *req)
{
	const struct kw_nvme_cmd *cmd = &req->cmd;
	uint8_t log_id = cmd->cdw10;
	const struct kw_log_window window = {
		.data = req->data.iov_base,
		.offset = (uint64_t)cmd->cdw13 << 32 | cmd->cdw12,
		.length = length_of(cmd),
		.specific = cmd->cdw10 >> 8 & 0x7f,
	};
	uint64_t size = read_log(req->queue, log_id, &window);

	if (size == 0)
		return KW_REFUSED(KW_STATUS_SPECIFIC(NVME_SC_INVALID_LOG_PAGE));
	if (window.offset > size || window.offset % 4 != 0 || cmd->cdw14 & OFFSET_IS_INDEX_BIT)
		return KW_BAD_FIELD;
	if (log_id == NVME_LOG_LID_SMART && cmd->nsid != 0 && cmd->nsid != NVME_NSID_ALL)
		return KW_BAD_FIELD;
	if (log_id == NVME_LOG_LID_RESERVATION)
		kw_notices_drop_oldest(req->queue->ctrlr);
	if (!(cmd->cdw10 & RETAIN_EVENT_BIT))
		kw_events_acknowledge(req->queue->ctrlr, log_id);
	return NVME_SC_SUCCESS;
}

static kw_status check_get_log(struct kw_req *req)
{
	return req->data.iov_len >= length_of(&req->cmd) ? NVME_SC_SUCCESS : KW_BAD_LENGTH;
}

const struct kw_command kw_get_log_command = {.check = check_get_log, .control = get_log};

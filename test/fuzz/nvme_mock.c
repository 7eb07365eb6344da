#include "nvme_mock.h"

#include "net/net.h"
#include "one_thread.h"

#include <unistd.h>

#define MAX_WAITING 128
#define PAGE_SIZE_MAX (5 * KW_KIB)
#define PIECES_MAX 32
#define DATA_PIECE_MAX (32 * KW_KIB)
#define CAPABILITIES (63 | 1ULL << NVME_CAP_TO_SHIFT)

enum page {
	PAGE_CTRLR,
	PAGE_LIMITS,
	PAGE_LIST,
	PAGE_NAMESPACE,
	PAGE_OTHER_NAMESPACE,
	PAGE_DESCRIPTORS,
	PAGE_ANA,
	PAGE_DISCOVERY,
	PAGE_GREETING, /* Its bits flip those of ICResp. */
	PAGE_ZEROS,
	PAGES,
};

struct link {
	struct wire wire;
	bool is_io;
	uint32_t configuration;
	struct kw_dhchap chap;
};

struct waiting {
	struct link *link;
	bool is_greeting;
	struct kw_nvme_cmd cmd;
	uint32_t solicited;
	uint32_t received;
};

struct mock_manner mock_manner;
uint8_t mock_pattern[WIRE_DATA_MAX];

static int listener;
static struct link links[MOCK_LINKS];
static struct waiting waiting[MAX_WAITING];
static unsigned int waiting_count;
static bool was_spoiled;
static _Alignas(8) uint8_t pages[PAGES][PAGE_SIZE_MAX];

/* Pages */

static void describe_controller(struct nvme_id_ctrl *id)
{
	memcpy(id->sn, "1   ", 4);
	memcpy(id->mn, "Mock", 4);
	id->ver = 0x10400;
	id->mdts = 4;
	id->cmic = NVME_CTRL_CMIC_MULTI_ANA_REPORTING;
	id->oaes = NVME_CTRL_OAES_NA | NVME_CTRL_OAES_ANA | NVME_CTRL_OAES_DL;
	id->oncs = NVME_CTRL_ONCS_COMPARE | NVME_CTRL_ONCS_DSM | NVME_CTRL_ONCS_WRITE_ZEROES;
	id->nn = 4;
	id->nanagrpid = 2;
	id->ioccsz = (sizeof(struct kw_nvme_cmd) + KW_KIB) / 16;
}

static void describe_namespaces(void)
{
	const uint32_t list[] = {1, 2};
	const uint8_t descriptors[] = {NVME_NIDT_CSI, 1, 0, 0, 0, NVME_NIDT_UUID, 16, 0, 0, 1};
	const struct nvme_ana_group_desc group = {1, 2, .state = NVME_ANA_STATE_OPTIMIZED};
	uint8_t *ana = pages[PAGE_ANA];

	memcpy(pages[PAGE_LIST], list, sizeof(list));
	memcpy(pages[PAGE_DESCRIPTORS], descriptors, sizeof(descriptors));
	for (int i = 0; i < 2; i++) {
		struct nvme_id_ns *id = (void *)pages[PAGE_NAMESPACE + i];

		id->nsze = 1024;
		id->lbaf[0].ds = i == 0 ? 9 : 12;
	}
	((struct nvme_ana_log *)ana)->ngrps = 1;
	memcpy(ana + sizeof(struct nvme_ana_log), &group, sizeof(group));
	memcpy(ana + sizeof(struct nvme_ana_log) + sizeof(group), list, sizeof(list));
}

static void describe_discovery(struct nvmf_discovery_log *log)
{
	static const char *const addresses[] = {"127.0.0.1", "::1", "0.0.0.0", "::"};

	log->numrec = KW_COUNT_OF(addresses);
	for (size_t i = 0; i < KW_COUNT_OF(addresses); i++) {
		struct nvmf_disc_log_entry *entry = &log->entries[i];

		entry->trtype = NVMF_TRTYPE_TCP;
		entry->adrfam = i % 2 ? NVMF_ADDR_FAMILY_IP6 : NVMF_ADDR_FAMILY_IP4;
		entry->subtype = NVME_NQN_NVME;
		snprintf(entry->trsvcid, sizeof(entry->trsvcid), "4420");
		snprintf(entry->subnqn, sizeof(entry->subnqn), MOCK_NQN);
		snprintf(entry->traddr, sizeof(entry->traddr), "%s", addresses[i]);
	}
}

void mock_patch_page(struct fuzz_input *input)
{
	uint8_t *page = pages[fuzz_u8(input) % PAGE_ZEROS];
	size_t offset = fuzz_u16(input) % PAGE_SIZE_MAX;
	size_t length = fuzz_u8(input);

	fuzz_take(input, page + offset, KW_MIN(length, PAGE_SIZE_MAX - offset));
}

static enum page page_for(const struct kw_nvme_cmd *cmd)
{
	uint8_t which = cmd->cdw10;

	if (cmd->opcode != nvme_admin_identify && which == NVME_LOG_LID_DISCOVER)
		return PAGE_DISCOVERY;
	if (cmd->opcode != nvme_admin_identify)
		return which == NVME_LOG_LID_ANA ? PAGE_ANA : PAGE_ZEROS;
	switch (which) {
	case NVME_IDENTIFY_CNS_CTRL:
		return PAGE_CTRLR;
	case NVME_IDENTIFY_CNS_NS:
		return cmd->nsid % 2 ? PAGE_NAMESPACE : PAGE_OTHER_NAMESPACE;
	case NVME_IDENTIFY_CNS_NS_ACTIVE_LIST:
		return PAGE_LIST;
	case NVME_IDENTIFY_CNS_NS_DESC_LIST:
		return PAGE_DESCRIPTORS;
	default:
		return PAGE_LIMITS;
	}
}

/* What the host sends */

static void forget(struct waiting *entry)
{
	waiting_count--;
	memmove(entry, entry + 1, (waiting + waiting_count - entry) * sizeof(*entry));
}

static bool is_fabrics(const struct kw_nvme_cmd *cmd, uint8_t type)
{
	return cmd->opcode == nvme_admin_fabrics && cmd->fctype == type;
}

static void take_data(struct waiting *entry)
{
	const struct iovec *data = &entry->link->wire.data;
	struct kw_dhchap *chap = &entry->link->chap;
	uint8_t opcode = entry->cmd.opcode;

	fuzz_require(data->iov_len <= entry->cmd.sgl.length - entry->received);
	if (entry->link->is_io && (opcode == nvme_cmd_write || opcode == nvme_cmd_compare))
		fuzz_require(
			!memcmp(data->iov_base, mock_pattern + entry->received, data->iov_len));
	if (is_fabrics(&entry->cmd, nvme_fabrics_type_auth_send) && chap->step < KW_DHCHAP_DONE)
		kw_dhchap_ctrlr_take(chap, data->iov_base, data->iov_len);
	entry->received += data->iov_len;
}

static void take_solicited_data(const struct link *link, const struct kw_pdu_transfer *pdu)
{
	struct waiting *entry = waiting;

	if (link->wire.is_spoiled)
		return;
	while (entry < waiting + waiting_count &&
	       (entry->link != link || entry->cmd.cid != pdu->cid))
		entry++;
	fuzz_require(entry < waiting + waiting_count);
	fuzz_require(pdu->offset == entry->received && pdu->length == link->wire.data.iov_len);
	take_data(entry);
	fuzz_require(entry->received <= entry->solicited);
}

static void received(struct wire *wire, const struct kw_pdu_header *header)
{
	struct link *link = KW_CONTAINER_OF(wire, struct link, wire);

	if (header->type == KW_PDU_H2C_DATA)
		take_solicited_data(link, (const void *)header);
	if (header->type != KW_PDU_IC_REQ && header->type != KW_PDU_COMMAND)
		return;
	/* Only bytes that were not meant can complete commands behind our back. */
	if (waiting_count == MAX_WAITING) {
		fuzz_require(mock_was_spoiled());
		return;
	}
	struct waiting *entry = &waiting[waiting_count++];

	*entry = (struct waiting){.link = link, .is_greeting = header->type == KW_PDU_IC_REQ};
	if (entry->is_greeting)
		return;
	entry->cmd = ((const struct kw_pdu_command *)header)->cmd;
	take_data(entry);
	entry->solicited = entry->received;
	if (is_fabrics(&entry->cmd, nvme_fabrics_type_connect))
		link->is_io = entry->cmd.connect.qid != 0;
}

/* Answers */

static void answer_greeting(struct wire *wire)
{
	const struct kw_pdu_initialize *flipped = (const void *)pages[PAGE_GREETING];
	struct kw_pdu_initialize response = {
		.header.type = KW_PDU_IC_RESP,
		.digests = wire->reader.digests,
		.limit = KW_PAGE_SIZE,
	};

	response.version ^= flipped->version;
	response.alignment ^= flipped->alignment;
	response.digests ^= flipped->digests;
	response.limit ^= flipped->limit;
	wire_put_greeting(wire, response);
	wire->format.digests = wire->reader.digests;
}

/* Not so small that an input gets slow. */
static uint32_t piece_of(uint32_t left, uint32_t whole)
{
	uint32_t piece = mock_manner.data_piece ? mock_manner.data_piece : DATA_PIECE_MAX;

	piece = KW_MAX(piece, whole / PIECES_MAX);
	piece = KW_MIN(piece, DATA_PIECE_MAX);
	return KW_MIN(piece, left);
}

static void solicit(struct waiting *entry)
{
	uint32_t length = entry->cmd.sgl.length;
	const struct kw_pdu_transfer r2t = {
		.header.type = KW_PDU_R2T,
		.cid = entry->cmd.cid,
		.offset = entry->solicited,
		.length = piece_of(length - entry->solicited, length),
	};

	entry->solicited += r2t.length;
	wire_put(&entry->link->wire, &r2t, NULL, 0);
}

static void fetch(const struct waiting *entry, uint32_t offset, uint8_t *to, uint32_t length)
{
	const struct kw_nvme_cmd *cmd = &entry->cmd;
	const uint8_t *from = pages[page_for(cmd)];
	size_t size = PAGE_SIZE_MAX;

	if (is_fabrics(cmd, nvme_fabrics_type_auth_receive)) {
		from = entry->link->chap.message;
		size = entry->link->chap.message_length;
	} else if (entry->link->is_io) {
		from = mock_pattern;
		size = sizeof(mock_pattern);
	} else {
		offset += cmd->cdw12 % PAGE_SIZE_MAX;
	}
	memset(to, 0, length);
	if (offset < size)
		memcpy(to, from + offset, KW_MIN(length, size - offset));
}

static void put_data(const struct waiting *entry, uint8_t last_flags)
{
	static uint8_t data[DATA_PIECE_MAX];
	struct kw_pdu_transfer pdu = {.header.type = KW_PDU_C2H_DATA, .cid = entry->cmd.cid};
	uint32_t length = entry->cmd.sgl.length;

	for (; pdu.offset < length; pdu.offset += pdu.length) {
		pdu.length = piece_of(length - pdu.offset, length);
		pdu.header.flags = pdu.offset + pdu.length == length ? last_flags : 0;
		fetch(entry, pdu.offset, data, pdu.length);
		wire_put(&entry->link->wire, &pdu, data, pdu.length);
	}
	entry->link->chap.message_length = 0;
}

static uint64_t result_of(const struct waiting *entry)
{
	const struct kw_nvme_cmd *cmd = &entry->cmd;
	struct link *link = entry->link;

	if (is_fabrics(cmd, nvme_fabrics_type_connect))
		return 1 | (mock_manner.credentials.key ? KW_CONNECT_NEEDS_AUTHENTICATION : 0);
	if (is_fabrics(cmd, nvme_fabrics_type_property_set))
		link->configuration = cmd->property.value;
	if (!is_fabrics(cmd, nvme_fabrics_type_property_get))
		return 0;
	if (cmd->property.offset == NVME_REG_CAP)
		return CAPABILITIES;
	return NVME_CC_EN(link->configuration) |
	       (NVME_CC_SHN(link->configuration) ? NVME_CSTS_SHST_CMPLT << NVME_CSTS_SHST_SHIFT
						 : 0);
}

static void complete(struct waiting *entry, uint64_t result)
{
	const struct kw_pdu_response response = {
		.header.type = KW_PDU_RESPONSE,
		.cpl.result = result ^ mock_manner.flipped_result,
		.cpl.cid = entry->cmd.cid,
		.cpl.status_and_phase = mock_manner.status << 1,
	};
	bool has_data = kw_cmd_direction(&entry->cmd) == KW_TO_HOST && entry->cmd.sgl.length > 0 &&
			mock_manner.status == NVME_SC_SUCCESS;

	if (has_data)
		put_data(entry, KW_PDU_LAST | (mock_manner.folds_success ? KW_PDU_SUCCESS : 0));
	if (!has_data || !mock_manner.folds_success)
		wire_put(&entry->link->wire, &response, NULL, 0);
	mock_manner.status = NVME_SC_SUCCESS;
	mock_manner.flipped_result = 0;
	forget(entry);
}

static bool is_event_request(const struct waiting *entry)
{
	return !entry->link->is_io && entry->cmd.opcode == nvme_admin_async_event;
}

static void answer(struct waiting *entry)
{
	bool lacks_data = kw_cmd_direction(&entry->cmd) == KW_TO_CONTROLLER &&
			  entry->received < entry->cmd.sgl.length;

	if (entry->is_greeting) {
		answer_greeting(&entry->link->wire);
		forget(entry);
	} else if (lacks_data && mock_manner.status == NVME_SC_SUCCESS) {
		solicit(entry);
	} else {
		complete(entry, result_of(entry));
	}
}

bool mock_answer(unsigned int index)
{
	struct waiting *ready[MAX_WAITING];
	unsigned int count = 0;

	for (struct waiting *entry = waiting; entry < waiting + waiting_count; entry++) {
		if (!is_event_request(entry) && entry->received == entry->solicited)
			ready[count++] = entry;
	}
	if (count > 0)
		answer(ready[index % count]);
	return count > 0;
}

void mock_report_event(uint32_t result)
{
	for (struct waiting *entry = waiting; entry < waiting + waiting_count; entry++) {
		if (is_event_request(entry)) {
			complete(entry, result);
			return;
		}
	}
}

/* Connections */

static void end_link(struct link *link)
{
	was_spoiled |= link->wire.is_spoiled;
	link->wire.is_spoiled = false;
	wire_close(&link->wire);
	kw_dhchap_end(&link->chap);
	for (unsigned int i = waiting_count; i > 0; i--) {
		if (waiting[i - 1].link == link)
			forget(&waiting[i - 1]);
	}
}

/* Returns a descriptor that closes with a reset, so that no port lingers. */
static int accept_host(void)
{
	const struct linger reset = {.l_onoff = 1};
	union kw_address local;
	union kw_address peer;
	int fd = kw_tcp_accept(listener, &local, &peer);

	if (fd >= 0)
		setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
	return fd;
}

static bool accept_link(void)
{
	struct link *link = links;

	while (link < links + MOCK_LINKS && link->wire.fd >= 0)
		link++;
	int fd = link < links + MOCK_LINKS ? accept_host() : -1;

	if (fd < 0)
		return false;
	wire_open(&link->wire, fd, true, received);
	link->is_io = false;
	link->configuration = 0;
	link->chap = (struct kw_dhchap){.hostnqn = MOCK_HOST_NQN, .subnqn = MOCK_NQN};
	kw_dhchap_credentials_copy(&link->chap.credentials, &mock_manner.credentials);
	return true;
}

static void send_in_pieces(struct wire *wire)
{
	for (int i = 0; i < PIECES_MAX && wire_send(wire, mock_manner.stream_piece); i++)
		one_thread_settle();
	wire_send(wire, SIZE_MAX);
}

void mock_exchange(void)
{
	bool moved;

	do {
		for (struct link *link = links; link < links + MOCK_LINKS; link++)
			send_in_pieces(&link->wire);
		one_thread_settle();
		moved = false;
		for (struct link *link = links; link < links + MOCK_LINKS; link++) {
			if ((link->is_io && mock_manner.is_deaf) ||
			    !wire_receive(&link->wire, SIZE_MAX))
				continue;
			moved = true;
			if (link->wire.fd < 0)
				end_link(link);
		}
	} while (moved || accept_link());
}

struct wire *mock_wire(unsigned int index)
{
	struct wire *wire = &links[index % MOCK_LINKS].wire;

	return wire->fd >= 0 ? wire : NULL;
}

void mock_hang_up(unsigned int index)
{
	end_link(&links[index % MOCK_LINKS]);
}

bool mock_was_spoiled(void)
{
	for (size_t i = 0; i < MOCK_LINKS; i++)
		was_spoiled |= links[i].wire.is_spoiled;
	return was_spoiled;
}

void mock_reset(void)
{
	for (size_t i = 0; i < MOCK_LINKS; i++)
		end_link(&links[i]);
	for (int fd = accept_host(); fd >= 0; fd = accept_host())
		close(fd);
	was_spoiled = false;
	mock_manner = (struct mock_manner){0};
	memset(pages, 0, sizeof(pages));
	describe_controller((void *)pages[PAGE_CTRLR]);
	describe_namespaces();
	describe_discovery((void *)pages[PAGE_DISCOVERY]);
}

uint16_t mock_start(void)
{
	union kw_address address;
	socklen_t size = sizeof(address);
	struct kw_error err;

	fuzz_require(kw_address_resolve(&address, AF_INET, "127.0.0.1", NULL, &err) == 0);
	listener = kw_tcp_listen(&address);
	fuzz_require(listener >= 0 && getsockname(listener, &address.any, &size) == 0);
	for (size_t i = 0; i < MOCK_LINKS; i++)
		links[i].wire.fd = -1;
	for (size_t i = 0; i < sizeof(mock_pattern); i++)
		mock_pattern[i] = 1 + i % 251;
	mock_reset();
	return kw_address_port(&address);
}

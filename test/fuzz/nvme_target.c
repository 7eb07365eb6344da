#include "nvme_target.h"

#include "bdev/backend.h"
#include "nvmf/access.h"
#include "nvmf/reservations.h"

#define MAX_NAMESPACES 6
#define MAX_HELD 1024
/* Commands a second. Waiting for a limit takes real time, so an input has to ask for it. */
#define UNFELT_RATE 10000000
#define FELT_RATE 1000

struct kw_nvmf_transport *target_transport;
union kw_address target_address;
uint8_t *target_ram;
uint8_t target_pattern[RAM_SIZE];

static const char *const subsystem_nqns[] = {
	[TARGET_PLAIN] = "nqn.2026-01.io.keelway:plain",
	[TARGET_WITH_ANA] = "nqn.2026-01.io.keelway:ana",
	[TARGET_DISCOVERY] = NVME_DISC_SUBSYS_NAME,
};

static const char *const host_nqns[] = {
	"nqn.2026-01.io.keelway:host0",
	"nqn.2026-01.io.keelway:host1",
	"nqn.2026-01.io.keelway:keyed",
};

static const struct disk {
	enum target_subsystem subsystem;
	uint32_t nsid;
	const char *bdev;
	bool is_masked;
} disks[] = {
	{TARGET_PLAIN, 1, "Ram"},	{TARGET_PLAIN, 2, "Held"},
	{TARGET_PLAIN, 3, "Limited"},	{TARGET_PLAIN, 4, "ReadOnly", true},
	{TARGET_WITH_ANA, 1, "AnaRam"}, {TARGET_WITH_ANA, 2, "AnaHeld"},
};

static struct kw_subsystem *subsystems[TARGET_DISCOVERY + 1];
static uint8_t *other_ram[2];
static bool was_reconfigured;
static bool was_throttled;

/* Disks that hold their I/O, store nothing and read as zeros */

static struct kw_io *held[MAX_HELD];
static unsigned int held_count;

static kw_status hold(struct kw_bdev_channel *channel, struct kw_io *io)
{
	const struct kw_bdev_info *info = &channel->bdev->info;

	fuzz_require(io->offset_blocks <= info->block_count &&
		     io->block_count <= info->block_count - io->offset_blocks);
	fuzz_require(!info->read_only || io->type == KW_IO_READ || io->type == KW_IO_FLUSH);
	fuzz_require(held_count < MAX_HELD);
	held[held_count++] = io;
	return KW_STATUS_PENDING;
}

struct release {
	struct kw_io *io;
	kw_status status;
};

/* It touches the buffers only now, so that a sanitizer sees one that was freed too soon. */
static void release_on_reactor(void *arg)
{
	static uint8_t written[KW_BUFFER_MAX];
	const struct release *release = arg;
	struct kw_io *io = release->io;

	for (unsigned int i = 0; i < io->iov_count; i++) {
		if (io->type == KW_IO_READ)
			memset(io->iov[i].iov_base, 0, io->iov[i].iov_len);
		else if (io->type == KW_IO_WRITE)
			memcpy(written, io->iov[i].iov_base, io->iov[i].iov_len);
	}
	kw_bdev_complete(io, release->status);
}

bool target_release_io(unsigned int index, kw_status status)
{
	if (held_count == 0)
		return false;
	struct release release = {held[index % held_count], status};

	held[index % held_count] = held[held_count - 1];
	held_count--;
	kw_reactor_call(kw_reactor_at(0), release_on_reactor, &release);
	return true;
}

void target_release_all_io(void)
{
	while (target_release_io(0, NVME_SC_SUCCESS))
		continue;
}

static void add_holding_disk(struct kw_bdev *bdev, const char *name, bool read_only)
{
	static const struct kw_bdev_ops ops = {.product_name = "Holding disk", .submit = hold};
	struct kw_error err;

	*bdev = (struct kw_bdev){
		.info = {.name = name, .block_size = RAM_BLOCK_SIZE, .block_count = RAM_BLOCKS},
		.ops = &ops,
	};
	bdev->info.read_only = read_only;
	bdev->info.can_unmap = !read_only;
	bdev->info.has_write_cache = true;
	kw_control_lock();
	fuzz_require(kw_bdev_register(bdev, &err) == 0);
	kw_control_unlock();
}

/* Configuration */

static void add_namespace(const struct disk *disk)
{
	struct kw_error err;
	const struct kw_namespace_ids ids = {.eui64[0] = disk->is_masked};
	const struct kw_namespace_access access = {
		.is_masked = disk->is_masked,
		.reservations = kw_reservations_open(NULL, &err),
	};
	/* This fails while its predecessor drains. */
	struct kw_namespace *ns = kw_namespace_add(subsystems[disk->subsystem], disk->bdev,
						   disk->nsid, &ids, &access, &err);

	kw_reservations_release(access.reservations);
	if (ns && disk->is_masked)
		fuzz_require(kw_namespace_show(ns, host_nqns[0], &err) == 0);
}

static struct kw_namespace *namespace_of(const struct disk *disk)
{
	return kw_namespace_find(subsystems[disk->subsystem], disk->nsid);
}

static struct kw_listener *listener_of(enum target_subsystem subsystem)
{
	return TAILQ_FIRST(&subsystems[subsystem]->listeners);
}

static void add_listener(enum target_subsystem subsystem)
{
	struct kw_error err;

	fuzz_require(kw_listener_add(subsystems[subsystem], target_transport, &target_address,
				     false, &err) == 0);
}

static void set_ana_states(uint8_t state)
{
	struct kw_listener *listener = listener_of(TARGET_WITH_ANA);
	uint8_t states[MAX_NAMESPACES];
	struct kw_error err;

	memset(states, state, sizeof(states));
	if (listener)
		fuzz_require(kw_ana_set_states(subsystems[TARGET_WITH_ANA], listener, states,
					       &err) == 0);
}

static void toggle_namespace(const struct disk *disk)
{
	if (namespace_of(disk))
		kw_namespace_remove(namespace_of(disk));
	else
		add_namespace(disk);
}

static void toggle_listener(enum target_subsystem subsystem)
{
	if (listener_of(subsystem))
		kw_listener_remove(subsystems[subsystem], listener_of(subsystem));
	else
		add_listener(subsystem);
}

static void set_rate_limit(unsigned int per_second)
{
	one_thread_rpc("bdev_set_qos_limit", "{'name': 'Limited', 'rw_ios_per_sec': %u}",
		       per_second);
	was_throttled = per_second != UNFELT_RATE;
}

void target_reconfigure(uint8_t choice)
{
	static const uint8_t states[] = {NVME_ANA_STATE_OPTIMIZED, NVME_ANA_STATE_NONOPTIMIZED,
					 NVME_ANA_STATE_INACCESSIBLE};
	unsigned int kind = choice >> 4;
	unsigned int which = choice & 0xf;

	if (kind == 3)
		set_rate_limit(FELT_RATE);
	kw_control_lock();
	was_reconfigured = true;
	if (kind == 0)
		toggle_namespace(&disks[which % KW_COUNT_OF(disks)]);
	else if (kind == 1)
		set_ana_states(states[which % KW_COUNT_OF(states)]);
	else if (kind == 2)
		toggle_listener(which % KW_COUNT_OF(subsystems));
	kw_control_unlock();
}

static void restore_configuration(void)
{
	for (size_t i = 0; i < KW_COUNT_OF(subsystems); i++) {
		if (!listener_of(i))
			add_listener(i);
	}
	set_ana_states(NVME_ANA_STATE_OPTIMIZED);
	for (size_t i = 0; i < KW_COUNT_OF(disks); i++) {
		if (!namespace_of(&disks[i]))
			add_namespace(&disks[i]);
		fuzz_require(namespace_of(&disks[i]));
	}
	was_reconfigured = false;
}

static void forget_reservations(const struct kw_namespace *ns)
{
	if (ns->reservations->state->generation == 0)
		return;
	struct kw_reservation *state = calloc(1, sizeof(*state));

	fuzz_require(state);
	kw_reservations_publish(ns->reservations, state);
}

static bool has_drained(void)
{
	target_release_all_io();
	return kw_target.queues_in_use == 0 && kw_target.draining == 0;
}

void target_reset(void)
{
	one_thread_finish(has_drained);
	fuzz_require(held_count == 0 && kw_target.unconnected == 0);
	fuzz_require(LIST_EMPTY(&kw_group_at(0)->guarded));
	fuzz_require(kw_group_at(0)->placed_now[0] == 0 && kw_group_at(0)->placed_now[1] == 0);
	kw_control_lock();
	for (size_t i = 0; i < KW_COUNT_OF(subsystems); i++) {
		fuzz_require(TAILQ_EMPTY(&subsystems[i]->ctrlrs) && subsystems[i]->draining == 0);
		subsystems[i]->last_cntlid = 0;
	}
	if (was_reconfigured)
		restore_configuration();
	for (size_t i = 0; i < KW_COUNT_OF(disks); i++)
		forget_reservations(namespace_of(&disks[i]));
	kw_control_unlock();
	if (was_throttled)
		set_rate_limit(UNFELT_RATE);
	memset(target_ram, 0, RAM_SIZE);
	for (size_t i = 0; i < KW_COUNT_OF(other_ram); i++)
		memset(other_ram[i], 0, RAM_SIZE);
}

/* Starting */

/* With one thread, the blocks can be used after their loan too. */
static uint8_t *memory_of(const struct disk *disk)
{
	struct kw_bdev_channel *channel = namespace_of(disk)->channels[0].channel;
	const void *memory = kw_bdev_borrow(channel, 0, 1);

	fuzz_require(memory);
	kw_bdev_end_loan(channel, 0, 1, false);
	return (uint8_t *)memory;
}

static void find_memory(void *unused)
{
	target_ram = memory_of(&disks[0]);
	other_ram[0] = memory_of(&disks[2]);
	other_ram[1] = memory_of(&disks[4]);
}

static void add_disks(void)
{
	static const char ram[] = "{'name': '%s', 'block_size': %u, 'num_blocks': %zu}";
	static struct kw_bdev holding[3];

	one_thread_rpc("bdev_malloc_create", ram, "Ram", RAM_BLOCK_SIZE, RAM_SIZE / RAM_BLOCK_SIZE);
	one_thread_rpc("bdev_malloc_create", ram, "AnaRam", RAM_BLOCK_SIZE,
		       RAM_SIZE / RAM_BLOCK_SIZE);
	one_thread_rpc("bdev_malloc_create", ram, "Limited", KW_PAGE_SIZE, RAM_SIZE / KW_PAGE_SIZE);
	add_holding_disk(&holding[0], "Held", false);
	add_holding_disk(&holding[1], "AnaHeld", false);
	add_holding_disk(&holding[2], "ReadOnly", true);
}

static void add_subsystems(void)
{
	for (size_t i = 0; i < TARGET_DISCOVERY; i++)
		one_thread_rpc("nvmf_create_subsystem",
			       "{'nqn': '%s', 'allow_any_host': true, 'max_namespaces': %d, "
			       "'ana_reporting': %s, 'max_cntlid': 4, 'dmrsl': 16}",
			       subsystem_nqns[i], MAX_NAMESPACES,
			       i == TARGET_WITH_ANA ? "true" : "false");
	for (size_t i = 0; i < KW_COUNT_OF(subsystems); i++)
		subsystems[i] = kw_subsystem_find(subsystem_nqns[i]);
	one_thread_add_key("host", HOST_KEY);
	one_thread_add_key("ctrlr", CTRLR_KEY);
	one_thread_rpc("nvmf_subsystem_add_host",
		       "{'nqn': '%s', 'host': '%s', 'dhchap_key': 'host', "
		       "'dhchap_ctrlr_key': 'ctrlr'}",
		       subsystem_nqns[TARGET_PLAIN], host_nqns[KEYED_HOST]);
	/* It is only listed. */
	one_thread_rpc("nvmf_discovery_add_referral",
		       "{'address': {'trtype': 'TCP', 'traddr': '127.0.0.1'}}");
}

static void *pretend_to_listen(struct kw_nvmf_transport *transport, const union kw_address *address,
			       struct kw_error *err)
{
	return transport;
}

static void pretend_to_unlisten(void *listener)
{
}

void target_start(const struct kw_nvmf_transport_ops *ops)
{
	static struct kw_nvmf_transport_ops unlistening;
	struct kw_error err;

	one_thread_start();
	/* No lease runs out, however slow the machine is. */
	one_thread_rpc("nvmf_create_transport",
		       "{'trtype': 'TCP', 'max_queue_depth': %d, 'max_aq_depth': %d, "
		       "'max_io_qpairs_per_ctrlr': 3, 'in_capsule_data_size': %u, "
		       "'max_io_size': %u, 'num_shared_buffers': %d, 'min_kato': 600000}",
		       TARGET_DEPTH, TARGET_DEPTH, TARGET_CAPSULE_SIZE, TARGET_IO_SIZE,
		       TARGET_BUFFERS);
	unlistening = *ops;
	unlistening.listen = pretend_to_listen;
	unlistening.unlisten = pretend_to_unlisten;
	target_transport = TAILQ_FIRST(&kw_target.transports);
	target_transport->ops = &unlistening;
	fuzz_require(kw_address_resolve(&target_address, AF_INET, "127.0.0.1", "4420", &err) == 0);
	add_disks();
	add_subsystems();
	kw_control_lock();
	restore_configuration();
	kw_control_unlock();
	kw_reactor_call(kw_reactor_at(0), find_memory, NULL);
	set_rate_limit(UNFELT_RATE);
	for (size_t i = 0; i < RAM_SIZE; i++)
		target_pattern[i] = 1 + i % 251;
}

/* Commands */

static void fill_connect_data(struct target_role role, uint16_t cntlid, uint8_t *to)
{
	struct nvmf_connect_data data = {.hostid[0] = 1 + role.host, .cntlid = cntlid};

	snprintf(data.subsysnqn, sizeof(data.subsysnqn), "%s", subsystem_nqns[role.subsystem]);
	snprintf(data.hostnqn, sizeof(data.hostnqn), "%s", host_nqns[role.host]);
	memcpy(to, &data, sizeof(data));
}

void target_make_connect(struct target_role role, uint16_t cntlid, uint8_t attributes,
			 struct target_command *command)
{
	command->cmd = (struct kw_nvme_cmd){
		.opcode = nvme_admin_fabrics,
		.flags = KW_CMD_USES_SGL,
		.fctype = nvme_fabrics_type_connect,
		.sgl.length = sizeof(struct nvmf_connect_data),
		.connect = {.qid = role.qid, .sqsize = TARGET_DEPTH - 1, .attributes = attributes},
	};
	fill_connect_data(role, role.qid == 0 ? KW_CNTLID_DYNAMIC : cntlid, command->data);
}

void target_make_enable(struct target_command *command)
{
	command->cmd = (struct kw_nvme_cmd){
		.opcode = nvme_admin_fabrics,
		.flags = KW_CMD_USES_SGL,
		.fctype = nvme_fabrics_type_property_set,
		.property = {.offset = NVME_REG_CC, .value = 1},
	};
}

static bool is_connect(const struct kw_nvme_cmd *cmd)
{
	return cmd->opcode == nvme_admin_fabrics && cmd->fctype == nvme_fabrics_type_connect;
}

static uint32_t block_size_of(const struct kw_nvme_cmd *cmd)
{
	return cmd->nsid == 3 ? KW_PAGE_SIZE : RAM_BLOCK_SIZE;
}

static uint32_t fitting_io_length(const struct kw_nvme_cmd *cmd)
{
	switch (cmd->opcode) {
	case nvme_cmd_read:
	case nvme_cmd_write:
	case nvme_cmd_compare:
		return (cmd->rw.last_block + 1U) * block_size_of(cmd);
	case nvme_cmd_dsm:
		return ((cmd->cdw10 & 0xff) + 1) * sizeof(struct nvme_dsm_range);
	case nvme_cmd_copy:
		return ((cmd->cdw12 & 0xff) + 1) * sizeof(struct nvme_copy_range);
	case nvme_cmd_resv_register:
	case nvme_cmd_resv_acquire:
		return 2 * sizeof(uint64_t);
	case nvme_cmd_resv_release:
		return sizeof(uint64_t);
	case nvme_cmd_resv_report:
		return (cmd->cdw10 + 1) * 4;
	default:
		return 0;
	}
}

static uint32_t fitting_length(const struct kw_nvme_cmd *cmd, bool is_io)
{
	if (is_connect(cmd))
		return sizeof(struct nvmf_connect_data);
	if (cmd->opcode == nvme_admin_fabrics)
		return cmd->fctype >= nvme_fabrics_type_auth_send ? cmd->cdw11 : 0;
	if (is_io)
		return fitting_io_length(cmd);
	if (cmd->opcode == nvme_admin_get_log_page)
		return ((cmd->cdw10 >> 16) + 1) * 4;
	return cmd->opcode == nvme_admin_identify ? NVME_IDENTIFY_DATA_SIZE : 0;
}

static void fill_data(struct target_role role, struct target_command *command, size_t length)
{
	const struct kw_nvme_cmd *cmd = &command->cmd;
	size_t offset = cmd->rw.lba % RAM_BLOCKS * block_size_of(cmd) % RAM_SIZE;

	memset(command->data, 0, length);
	if (is_connect(cmd))
		fill_connect_data(role, cmd->connect.qid == 0 ? KW_CNTLID_DYNAMIC : 1,
				  command->data);
	else if (cmd->opcode == nvme_cmd_write || cmd->opcode == nvme_cmd_compare)
		memcpy(command->data, target_pattern + offset, KW_MIN(length, RAM_SIZE - offset));
}

/* In an input, followed by the patch. */
struct __attribute__((packed)) written_command {
	uint8_t opcode;
	uint8_t flags; /* With the bit for SGLs inverted. */
	uint8_t cid;
	int8_t nsid;
	uint32_t cdw10_to_14[5];
	int16_t length_error;
	uint16_t patch_offset;
	uint8_t patch_length;
};

void target_take_command(struct fuzz_input *input, struct target_role role,
			 struct target_command *command)
{
	struct kw_nvme_cmd *cmd = &command->cmd;
	struct written_command written;

	fuzz_take(input, &written, sizeof(written));
	*cmd = (struct kw_nvme_cmd){
		.opcode = written.opcode,
		.flags = written.flags ^ KW_CMD_USES_SGL,
		.cid = written.cid,
		.nsid = (uint32_t)written.nsid,
		.cdw10 = written.cdw10_to_14[0],
		.cdw11 = written.cdw10_to_14[1],
		.cdw12 = written.cdw10_to_14[2],
		.cdw13 = written.cdw10_to_14[3],
		.cdw14 = written.cdw10_to_14[4],
	};
	cmd->sgl.length = fitting_length(cmd, role.qid != 0) + written.length_error;
	fill_data(role, command, KW_MIN(cmd->sgl.length, sizeof(command->data)));
	fuzz_take(input, command->data + written.patch_offset % (TARGET_IO_SIZE - UINT8_MAX),
		  written.patch_length);
	command->is_patched = written.patch_length > 0;
}

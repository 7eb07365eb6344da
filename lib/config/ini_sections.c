/* What each section and key of SPDK's old INI format means. */
#include "config/ini.h"

/* clang-format off */
#define TEXT(name) {.param = (name), .type = KW_INI_TEXT}
#define NUMBER(name) {.param = (name), .type = KW_INI_NUMBER}
#define BOOL(name) {.param = (name), .type = KW_INI_BOOL}
#define SPECIAL(name, kind) {.param = (name), .type = (kind)}
#define OPTIONAL(name, kind) {.param = (name), .type = (kind), .optional = true}
#define BLOCK_SIZE_OR_512 \
	{.param = "block_size", .type = KW_INI_NUMBER, .optional = true, .fallback = "512"}

#define KEY(key, call, ...) .name = (key), .method = (call), .fields = {__VA_ARGS__}
#define KEYS(...) .keys = (const struct kw_ini_key[]){__VA_ARGS__, {0}}

#define NVME_OPTION(key, field) {KEY(key, "bdev_nvme_set_options", field)}
#define TRANSPORT_OPTION(key, field) {KEY(key, "nvmf_create_transport", field)}
#define SUBSYSTEM_OPTION(key, field) {KEY(key, "nvmf_create_subsystem", field)}
#define FILE_DISK(key, call) \
	{KEY(key, call, TEXT("filename"), TEXT("name"), OPTIONAL("block_size", KW_INI_NUMBER)), \
	 .repeats = true}
#define RATE_LIMIT(key, param) \
	{KEY(key, "bdev_set_qos_limit", TEXT("name"), NUMBER(param)), .repeats = true}
#define ISCSI_OPTION(key, ...) {KEY(key, "iscsi_set_options", __VA_ARGS__)}
#define NODE_KEY(key, ...) KEY(key, "iscsi_create_target_node", __VA_ARGS__)
#define CHAP_WORDS SPECIAL("None|Auto|CHAP|Mutual", KW_INI_CHAP), OPTIONAL("Mutual", KW_INI_CHAP)
#define TAG(name, of) {.param = (name), .type = KW_INI_TAG, .section = (of)}
#define OWN_TAG(of, call) \
	{KEY("", call, {.param = "tag", .type = KW_INI_OWN_TAG, .section = (of)}), .required = true}
#define LACKING(section, owner, method) {section, owner, .feature = (method)}

const struct kw_ini_section kw_ini_sections[] = {
	{"Global", "bdev", KEYS(
		{.name = "ReactorMask", .warning = "choose the cores with -m"},
		{.name = "Comment"},
		{.name = "LogFacility"},
		{.name = "NoPci"},
		{.name = "SharedMemoryID"},
		{.name = "TpointGroupMask"})},
	{"Bdev", "bdev", KEYS(
		{KEY("BdevIoPoolSize", "bdev_set_options", NUMBER("bdev_io_pool_size"))},
		{KEY("BdevIoCacheSize", "bdev_set_options", NUMBER("bdev_io_cache_size"))})},
	{"Gpt", "bdev", KEYS({.name = "Disable"})},
	{"Ioat", "accel", KEYS({.name = "Enable"}, {.name = "Disable"}, {.name = "Whitelist"})},
	{"Vmd", "vmd", KEYS({KEY("Enable", "vmd_enable", SPECIAL("yes|no", KW_INI_SWITCH))})},
	{"Nvme", "bdev", KEYS(
		NVME_OPTION("RetryCount", NUMBER("transport_retry_count")),
		NVME_OPTION("TimeoutUsec", NUMBER("timeout_us")),
		NVME_OPTION("ActionOnTimeout", TEXT("action_on_timeout")),
		NVME_OPTION("AdminPollRate", NUMBER("nvme_adminq_poll_period_us")),
		NVME_OPTION("IOPollRate", NUMBER("nvme_ioq_poll_period_us")),
		NVME_OPTION("DelayCmdSubmit", BOOL("delay_cmd_submit")),
		{KEY("HotplugPollRate", "bdev_nvme_set_hotplug", NUMBER("period_us"))},
		{KEY("HotplugEnable", "bdev_nvme_set_hotplug",
		     {.param = "enable", .type = KW_INI_BOOL, .fallback = "No"})},
		{KEY("HostNQN", NULL, TEXT("hostnqn"))},
		{KEY("TransportID", "bdev_nvme_attach_controller",
		     SPECIAL("\"transport ID\"", KW_INI_TRANSPORT_ID), TEXT("name"),
		     OPTIONAL("prchk", KW_INI_PRCHK)),
		 .repeats = true, .inherits = "HostNQN"})},
	{"Malloc", "bdev", KEYS(
		{KEY("NumberOfLuns", "bdev_malloc_create", SPECIAL("count", KW_INI_COPIES)),
		 .required = true},
		{KEY("LunSizeInMB", "bdev_malloc_create", SPECIAL("MiB", KW_INI_MIB)),
		 .required = true},
		{KEY("BlockSize", "bdev_malloc_create",
		     {.param = "block_size", .type = KW_INI_NUMBER, .fallback = "512"})})},
	{"Null", "bdev", KEYS(
		{KEY("Dev", "bdev_null_create", TEXT("name"), SPECIAL("MiB", KW_INI_MIB),
		     BLOCK_SIZE_OR_512, OPTIONAL("md_size", KW_INI_NUMBER),
		     OPTIONAL("dif_type", KW_INI_NUMBER)),
		 .repeats = true})},
	{"AIO", "bdev", KEYS(FILE_DISK("AIO", "bdev_aio_create"))},
	{"URING", "bdev", KEYS(FILE_DISK("URING", "bdev_uring_create"))},
	{"Ceph", "bdev", KEYS(
		{KEY("Ceph", "bdev_rbd_create", TEXT("pool_name"), TEXT("rbd_name"),
		     BLOCK_SIZE_OR_512),
		 .repeats = true})},
	LACKING("Pmem", "bdev", "bdev_pmem_create"),
	LACKING("VirtioUser", "bdev", "bdev_virtio_attach_controller"),
	LACKING("VirtioPci", "bdev", "bdev_virtio_attach_controller"),
	LACKING("iSCSI_Initiator", "bdev", "bdev_iscsi_create"),
	{"Split", "bdev", KEYS(
		{KEY("Split", "bdev_split_create", TEXT("base_bdev"), NUMBER("split_count"),
		     OPTIONAL("split_size_mb", KW_INI_NUMBER)),
		 .repeats = true})},
	LACKING("RAID", "bdev", "bdev_raid_create"),
	{"BdevError", "bdev", KEYS(
		{KEY("BdevError", "bdev_error_create", TEXT("base_name")), .repeats = true})},
	LACKING("Passthru", "bdev", "bdev_passthru_create"),
	LACKING("OCF", "bdev", "bdev_ocf_create"),
	LACKING("Crypto", "bdev", "bdev_crypto_create"),
	{"QoS", "bdev", KEYS(
		RATE_LIMIT("Limit_IOPS", "rw_ios_per_sec"),
		RATE_LIMIT("Limit_BPS", "rw_mbytes_per_sec"),
		RATE_LIMIT("Limit_Read_BPS", "r_mbytes_per_sec"),
		RATE_LIMIT("Limit_Write_BPS", "w_mbytes_per_sec"))},
	{"Nvmf", "nvmf", KEYS(
		{KEY("MaxSubsystems", "nvmf_set_max_subsystems", NUMBER("max_subsystems"))},
		{KEY("AdminCmdPassthruIdentifyCtrlr", "nvmf_set_config",
		     BOOL("admin_cmd_passthru.identify_ctrlr"))},
		{.name = "AcceptorPollRate"},
		{.name = "ConnectionScheduler"})},
	{"Transport", "nvmf", .repeats = true, KEYS(
		{KEY("Type", "nvmf_create_transport", TEXT("trtype")), .required = true},
		TRANSPORT_OPTION("MaxQueueDepth", NUMBER("max_queue_depth")),
		TRANSPORT_OPTION("MaxQueuesPerSession", NUMBER("max_qpairs_per_ctrlr")),
		TRANSPORT_OPTION("InCapsuleDataSize", NUMBER("in_capsule_data_size")),
		TRANSPORT_OPTION("MaxIOSize", NUMBER("max_io_size")),
		TRANSPORT_OPTION("IOUnitSize", NUMBER("io_unit_size")),
		TRANSPORT_OPTION("MaxAQDepth", NUMBER("max_aq_depth")),
		TRANSPORT_OPTION("NumSharedBuffers", NUMBER("num_shared_buffers")),
		TRANSPORT_OPTION("BufCacheSize", NUMBER("buf_cache_size")),
		TRANSPORT_OPTION("MaxSRQDepth", NUMBER("max_srq_depth")),
		TRANSPORT_OPTION("NoSRQ", BOOL("no_srq")),
		TRANSPORT_OPTION("C2HSuccess", BOOL("c2h_success")),
		TRANSPORT_OPTION("SockPriority", NUMBER("sock_priority")),
		TRANSPORT_OPTION("DifInsertOrStrip", BOOL("dif_insert_or_strip")))},
	{"Subsystem", "nvmf", .repeats = true, KEYS(
		{KEY("NQN", "nvmf_create_subsystem", TEXT("nqn")), .required = true},
		SUBSYSTEM_OPTION("SN", TEXT("serial_number")),
		SUBSYSTEM_OPTION("MN", TEXT("model_number")),
		SUBSYSTEM_OPTION("MaxNamespaces", NUMBER("max_namespaces")),
		SUBSYSTEM_OPTION("AllowAnyHost", BOOL("allow_any_host")),
		{KEY("Host", "nvmf_subsystem_add_host", TEXT("host")),
		 .repeats = true, .inherits = "NQN"},
		{KEY("Namespace", "nvmf_subsystem_add_ns", TEXT("namespace.bdev_name"),
		     OPTIONAL("namespace.nsid", KW_INI_NUMBER),
		     OPTIONAL("namespace.uuid", KW_INI_TEXT)),
		 .repeats = true, .inherits = "NQN"},
		{KEY("Listen", "nvmf_subsystem_add_listener", TEXT("listen_address.trtype"),
		     SPECIAL("address:port", KW_INI_ADDRESS)),
		 .repeats = true, .inherits = "NQN"})},
	/* It listens only once it has its disks, or a waiting guest's commands would fail. */
	{"VhostScsi", "vhost", .repeats = true, KEYS(
		{KEY("Name", "vhost_create_scsi_controller", TEXT("ctrlr")), .required = true},
		{KEY("Cpumask", "vhost_create_scsi_controller", TEXT("cpumask"))},
		{KEY("", "vhost_create_scsi_controller",
		     {.param = "delay", .type = KW_INI_BOOL, .fallback = "Yes"})},
		{KEY("Target", "vhost_scsi_controller_add_target", NUMBER("scsi_target_num"),
		     TEXT("bdev_name")),
		 .repeats = true, .inherits = "Name"},
		{KEY("Name", "vhost_start_scsi_controller", TEXT("ctrlr"))})},
	{"VhostBlk", "vhost", .repeats = true, KEYS(
		{KEY("Name", "vhost_create_blk_controller", TEXT("ctrlr")), .required = true},
		{KEY("Dev", "vhost_create_blk_controller", TEXT("dev_name")), .required = true},
		{KEY("ReadOnly", "vhost_create_blk_controller", BOOL("readonly"))},
		{KEY("PackedRing", "vhost_create_blk_controller", BOOL("packed_ring"))},
		{KEY("Cpumask", "vhost_create_blk_controller", TEXT("cpumask"))})},
	LACKING("VhostNvme", "vhost", "vhost_create_nvme_controller"),
	{"iSCSI", "iscsi", KEYS(
		ISCSI_OPTION("NodeBase", TEXT("node_base")),
		ISCSI_OPTION("AuthFile", TEXT("auth_file")),
		ISCSI_OPTION("MaxSessions", NUMBER("max_sessions")),
		ISCSI_OPTION("MaxConnectionsPerSession", NUMBER("max_connections_per_session")),
		ISCSI_OPTION("MaxQueueDepth", NUMBER("max_queue_depth")),
		ISCSI_OPTION("DefaultTime2Wait", NUMBER("default_time2wait")),
		ISCSI_OPTION("DefaultTime2Retain", NUMBER("default_time2retain")),
		ISCSI_OPTION("FirstBurstLength", NUMBER("first_burst_length")),
		ISCSI_OPTION("ImmediateData", BOOL("immediate_data")),
		ISCSI_OPTION("AllowDuplicateIsid", BOOL("allow_duplicated_isid")),
		ISCSI_OPTION("ErrorRecoveryLevel", NUMBER("error_recovery_level")),
		ISCSI_OPTION("Timeout", NUMBER("nop_timeout")),
		ISCSI_OPTION("NopInInterval", NUMBER("nop_in_interval")),
		ISCSI_OPTION("DiscoveryAuthMethod", CHAP_WORDS),
		ISCSI_OPTION("DiscoveryAuthGroup", TAG("chap_group", "AuthGroup")),
		{.name = "MinConnectionsPerCore"},
		{.name = "Comment"})},
	{"PortalGroup", "iscsi", .repeats = true, KEYS(
		OWN_TAG("PortalGroup", "iscsi_create_portal_group"),
		{KEY("Portal", "iscsi_create_portal_group", SPECIAL("label", KW_INI_LABEL),
		     SPECIAL("address:port", KW_INI_PORTAL)),
		 .list = "portals", .required = true},
		{.name = "Comment"})},
	{"InitiatorGroup", "iscsi", .repeats = true, KEYS(
		OWN_TAG("InitiatorGroup", "iscsi_create_initiator_group"),
		{KEY("InitiatorName", "iscsi_create_initiator_group", TEXT("name")),
		 .list = "initiators", .required = true},
		{KEY("Netmask", "iscsi_create_initiator_group", TEXT("netmask")),
		 .list = "netmasks", .required = true},
		{.name = "Comment"})},
	{"AuthGroup", "iscsi", .repeats = true, .has_secrets = true, KEYS(
		OWN_TAG("AuthGroup", "iscsi_create_auth_group"),
		{KEY("Auth", "iscsi_create_auth_group", TEXT("user"), TEXT("secret"),
		     OPTIONAL("muser", KW_INI_TEXT), OPTIONAL("msecret", KW_INI_TEXT)),
		 .list = "secrets"},
		{.name = "Comment"})},
	{"TargetNode", "iscsi", .repeats = true, KEYS(
		{NODE_KEY("TargetName", TEXT("name")), .required = true},
		{NODE_KEY("TargetAlias", {.param = "alias_name", .fallback = ""})},
		{NODE_KEY("Mapping", TAG("pg_tag", "PortalGroup"), TAG("ig_tag", "InitiatorGroup")),
		 .list = "pg_ig_maps", .required = true},
		{NODE_KEY("LUN", TEXT("bdev_name")),
		 .list = "luns", .number = "lun_id", .required = true},
		{NODE_KEY("AuthMethod", CHAP_WORDS)},
		{NODE_KEY("AuthGroup", TAG("chap_group", "AuthGroup"))},
		{NODE_KEY("UseDigest", SPECIAL("Auto|Header|Data", KW_INI_DIGEST),
			  OPTIONAL("Data", KW_INI_DIGEST))},
		{NODE_KEY("QueueDepth",
			  {.param = "queue_depth", .type = KW_INI_NUMBER, .fallback = "0"})},
		{.name = "Comment"})},
	{0},
};
/* clang-format on */

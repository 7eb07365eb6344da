/* The module, and its methods as SPDK names them. */
#include "rbd.h"

#define USER_PARAM {"user_id", KEELWAY_PARAM_STRING, "--user", "Ceph user: admin, not client.admin"}
#define BDEV_PARAM {"name", KEELWAY_PARAM_STRING, "#1", "Name of the bdev", .required = true}
#define CLUSTER_PARAM \
	{"name", KEELWAY_PARAM_STRING, "#1", "Our name for the cluster", .required = true, .min = 1}

static const struct keelway_param create_params[] = {
	{"pool_name", KEELWAY_PARAM_STRING, "#1", "Pool", .required = true, .min = 1},
	{"rbd_name", KEELWAY_PARAM_STRING, "#2", "Image", .required = true, .min = 1},
	{"block_size", KEELWAY_PARAM_UINT, "#3", "Bytes in a block, a multiple of 512",
	 .required = true, .min = 512, .max = UINT32_MAX},
	{"name", KEELWAY_PARAM_STRING, "-b", "Name of the bdev; otherwise Ceph0, Ceph1 and so on"},
	{"cluster_name", KEELWAY_PARAM_STRING, "-c",
	 "A registered cluster, in place of a connection made from user_id and config"},
	USER_PARAM,
	{"config", KEELWAY_PARAM_STRING_MAP, NULL, "Ceph's options, in place of its default file"},
	{"uuid", KEELWAY_PARAM_UUID, "-u",
	 "UUID; otherwise derived from the cluster and the image"},
	{"read_only", KEELWAY_PARAM_BOOL, "-r --readonly", "Refuse writes"},
	{0},
};

static const struct keelway_param delete_params[] = {BDEV_PARAM, {0}};

static const struct keelway_param resize_params[] = {
	BDEV_PARAM,
	{"new_size", KEELWAY_PARAM_UINT, "#2", "Size in MiB, no less than now", .required = true,
	 .max = INT64_MAX >> 20},
	{0},
};

static const struct keelway_param register_params[] = {
	CLUSTER_PARAM,
	USER_PARAM,
	{"config_param", KEELWAY_PARAM_STRING_MAP, NULL, "Ceph's options, on top of the file's"},
	{"config_file", KEELWAY_PARAM_STRING, NULL, "Ceph's configuration; otherwise its default"},
	{"key_file", KEELWAY_PARAM_STRING, NULL, "Ceph keyring"},
	{"core_mask", KEELWAY_PARAM_STRING, NULL,
	 "Cores for Ceph's threads; otherwise those without a reactor"},
	{0},
};

static const struct keelway_param unregister_params[] = {CLUSTER_PARAM, {0}};

static const struct keelway_param list_params[] = {
	{"name", KEELWAY_PARAM_STRING, "-b", "Only this cluster"},
	{0},
};

static const struct keelway_method methods[] = {
	{
		.name = "bdev_rbd_create",
		.aliases = "construct_rbd_bdev",
		.help = "Make a bdev of a Ceph image",
		.result = "The bdev's name",
		.params = create_params,
		.output = KEELWAY_PRINT_STRING,
		.handler = disk_create,
	},
	{
		.name = "bdev_rbd_delete",
		.aliases = "delete_rbd_bdev",
		.help = "Delete an rbd bdev, and leave its image",
		.params = delete_params,
		.handler = disk_delete,
	},
	{
		.name = "bdev_rbd_resize",
		.help = "Grow an rbd bdev's image",
		.params = resize_params,
		.output = KEELWAY_PRINT_STRING,
		.handler = disk_resize,
	},
	{
		.name = "bdev_rbd_register_cluster",
		.help = "Connect to a Ceph cluster, for bdevs to share",
		.result = "The cluster's name",
		.params = register_params,
		.output = KEELWAY_PRINT_STRING,
		.handler = cluster_register,
	},
	{
		.name = "bdev_rbd_unregister_cluster",
		.help = "Disconnect from a Ceph cluster that has no bdevs",
		.params = unregister_params,
		.handler = cluster_unregister,
	},
	{
		.name = "bdev_rbd_get_clusters_info",
		.help = "List the registered Ceph clusters",
		.result = "An array of their parameters, less secrets; with a name, one object",
		.params = list_params,
		.output = KEELWAY_PRINT_STRING,
		.handler = cluster_list,
	},
	{0},
};

static const struct keelway_module module = {
	.name = "rbd",
	.methods = methods,
	.stop = clusters_stop,
	.has_stopped = jobs_are_over,
};

KEELWAY_MODULE(module);

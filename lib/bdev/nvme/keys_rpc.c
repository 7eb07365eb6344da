/* Changing the authentication keys of an attached controller, without disturbing its I/O. */
#include "bdev/nvme/module.h"

#include <errno.h>

/* A path that is down may be so for want of these keys, or because its target is away. */
static int try_on_live_paths(struct kw_controller *controller,
			     const struct kw_dhchap_credentials *keys, struct kw_error *err)
{
	struct kw_path *live[KW_PATHS_MAX];
	size_t count = 0;
	int result = 0;

	for (struct kw_path *each = NULL; (each = kw_path_next(controller, each));) {
		if (kw_path_info(each).state == KW_NVME_LIVE)
			live[count++] = kw_path_hold(each);
	}
	for (size_t i = 0; i < count; i++) {
		if (result == 0 && !live[i]->removed)
			result = kw_path_try_keys(live[i], keys, err);
		kw_path_release(live[i]);
	}
	if (result == 0 && controller->removed)
		return kw_fail(err, -ENODEV, "controller '%s' was detached meanwhile",
			       controller->name);
	return result;
}

static int record_key(const struct kw_path *path, const char *param, const struct kw_key *key,
		      struct kw_error *err)
{
	if (!path->record)
		return 0;
	if (key)
		return kw_record_set(path->record, param, json_string(kw_key_name(key)), err);
	kw_record_unset(path->record, param);
	return 0;
}

static int change_keys(struct kw_controller *controller, const struct kw_dhchap_credentials *keys,
		       struct kw_error *err)
{
	if (kw_nvme_is_drive(&kw_path_next(controller, NULL)->id))
		return kw_fail(err, -EINVAL, "controller '%s' is a drive, which uses no keys",
			       controller->name);
	if (try_on_live_paths(controller, keys, err) < 0)
		return -1;
	for (struct kw_path *each = NULL; (each = kw_path_next(controller, each));) {
		if (kw_nvme_set_keys(each->ctrlr, keys, err) < 0 ||
		    record_key(each, "dhchap_key", keys->key, err) < 0 ||
		    record_key(each, "dhchap_ctrlr_key", keys->ctrlr_key, err) < 0)
			return -1;
	}
	return 0;
}

static json_t *set_keys(const struct kw_args *args, struct kw_error *err)
{
	struct kw_controller *controller = kw_controller_find(kw_arg_string(args, "name"), err);
	struct kw_dhchap_credentials keys = {0};

	if (!controller)
		return NULL;
	controller->references++;
	bool is_set = kw_dhchap_keys_arg(args, &keys, err) == 0 &&
		      change_keys(controller, &keys, err) == 0;

	kw_dhchap_credentials_release(&keys);
	kw_controller_release(controller);
	return is_set ? json_true() : NULL;
}

static const struct kw_rpc_param set_keys_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name of the controller", .required = true},
	KW_HOST_KEY_PARAMS,
	{0},
};

static const struct kw_rpc_method keys_methods[] = {
	{
		.name = "bdev_nvme_set_keys",
		.help = "Replace the authentication keys of every path, if the connected paths' "
			"targets accept them; one that is left out is unset. Connections stay",
		.params = set_keys_params,
		.handler = set_keys,
	},
};

KW_RPC_REGISTER(keys_methods)

/* The keyring's methods. */
#include "keyring/keyring.h"

static json_t *add_key(const struct kw_args *args, struct kw_error *err)
{
	const char *name = kw_arg_string(args, "name");

	return kw_keyring_add(name, kw_arg_string(args, "path"), err) == 0 ? json_true() : NULL;
}

static json_t *remove_key(const struct kw_args *args, struct kw_error *err)
{
	return kw_keyring_remove(kw_arg_string(args, "name"), err) == 0 ? json_true() : NULL;
}

static json_t *get_keys(const struct kw_args *args, struct kw_error *err)
{
	return kw_keyring_describe();
}

static const struct kw_rpc_param add_params[] = {
	{"name", KW_PARAM_STRING, "#1", "What other calls will call the key", .required = true,
	 .min = 1, .max = 255},
	{"path", KW_PARAM_STRING, "#2",
	 "Absolute path of a file that this user owns and nobody else has access to",
	 .required = true},
	{0},
};

static const struct kw_rpc_param remove_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name of the key", .required = true},
	{0},
};

static const struct kw_rpc_method keyring_methods[] = {
	{
		.name = "keyring_file_add_key",
		.help = "Read a key for authentication or TLS from a file, and name it",
		.params = add_params,
		.handler = add_key,
	},
	{
		.name = "keyring_file_remove_key",
		.help = "Forget a key. Connections stay, and new ones that need it fail",
		.params = remove_params,
		.handler = remove_key,
	},
	{
		.name = "keyring_get_keys",
		.help = "List the keys, without their secrets",
		.result = "`[{name, module, removed, probed, refcnt, path}]`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_keys,
	},
};

KW_RPC_REGISTER(keyring_methods)

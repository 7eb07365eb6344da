/* The methods that tell clients which methods there are. */
#include "rpc/internal.h"

static const char *const type_names[] = {
	[KW_PARAM_STRING] = "string", [KW_PARAM_BOOL] = "bool",
	[KW_PARAM_UINT] = "uint",     [KW_PARAM_INT] = "int",
	[KW_PARAM_UUID] = "uuid",     [KW_PARAM_STRINGS] = "strings",
	[KW_PARAM_OBJECT] = "object", [KW_PARAM_STRING_MAP] = "string_map",
	[KW_PARAM_UINTS] = "uints",   [KW_PARAM_OBJECTS] = "objects",
};

static const char *const use_names[] = {
	[KW_PARAM_USED] = NULL,
	[KW_PARAM_IGNORED] = "ignored",
	[KW_PARAM_UNSUPPORTED] = "unsupported",
};

static const char *const state_names[] = {
	[KW_RPC_RUNTIME] = "runtime",
	[KW_RPC_STARTUP] = "startup",
	[KW_RPC_ANY_STATE] = "any",
};

static const char *const output_names[] = {
	[KW_PRINT_NOTHING] = "nothing",
	[KW_PRINT_JSON] = "json",
	[KW_PRINT_STRING] = "string",
	[KW_PRINT_LIST] = "list",
};

/* Returns the array. */
static json_t *append_words(json_t *array, const char *list)
{
	const char *word;
	size_t length;

	while ((length = kw_next_word(&list, &word)) > 0)
		json_array_append_new(array, json_stringn(word, length));
	return array;
}

static json_t *describe_words(const char *list)
{
	return list ? append_words(json_array(), list) : NULL;
}

static json_t *describe_bound(const struct kw_rpc_param *param, uint64_t bound)
{
	if (bound == 0)
		return NULL;
	return param->type == KW_PARAM_INT ? json_integer((json_int_t)bound) : kw_json_uint(bound);
}

/* NOLINTNEXTLINE(misc-no-recursion): it goes only as deep as the descriptions nest. */
static json_t *describe_params(const struct kw_rpc_param *params)
{
	json_t *list = json_array();

	for (const struct kw_rpc_param *param = params; param && param->name; param++) {
		json_t *entry = json_pack("{s:s, s:s, s:s*, s:s*}", "name", param->name, "type",
					  type_names[param->type], "help", param->help, "use",
					  use_names[param->use]);

		/* Setting NULL does nothing, which leaves out what does not apply. */
		json_object_set_new(entry, "required", param->required ? json_true() : NULL);
		json_object_set_new(entry, "default", kw_param_default(param));
		json_object_set_new(entry, "min", describe_bound(param, param->min));
		json_object_set_new(entry, "max", describe_bound(param, param->max));
		json_object_set_new(entry, "choices", describe_words(param->choices));
		json_object_set_new(entry, "cli", describe_words(param->cli));
		if (param->members)
			json_object_set_new(entry, "members", describe_params(param->members));
		json_array_append_new(list, entry);
	}
	return list;
}

static json_t *describe_method(const struct kw_rpc_method *method)
{
	return json_pack("{s:s, s:o*, s:o*, s:s*, s:s*, s:s, s:s, s:o}", "name", method->name,
			 "aliases", describe_words(method->aliases), "hidden_aliases",
			 describe_words(method->hidden_aliases), "help", method->help, "result",
			 method->result, "state", state_names[method->state], "output",
			 output_names[method->output], "params", describe_params(method->params));
}

static const struct kw_rpc_method *find_named(const struct kw_args *args, const char *field,
					      struct kw_error *err)
{
	const char *name = kw_arg_string(args, field);
	const struct kw_rpc_method *method = kw_rpc_obtain_for_client(name, err);

	if (!method)
		kw_error_set(err, KW_RPC_INVALID_PARAMS,
			     "%s is \"%.200s\", but there is no such method. %s", field, name,
			     err->message);
	return method;
}

static json_t *check_call(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_rpc_method *method = find_named(args, "method", err);

	if (!method || kw_rpc_check(method, kw_arg_json(args, "params"), err) != 0)
		return NULL;
	return json_true();
}

static json_t *describe_methods(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_rpc_method *wanted = NULL;
	const struct kw_rpc_method *method;

	if (kw_arg_given(args, "name") && !(wanted = find_named(args, "name", err)))
		return NULL;

	json_t *list = json_array();

	for (size_t i = 0; (method = kw_rpc_method_at(i)); i++) {
		if (wanted ? method == wanted : kw_rpc_is_allowed(method))
			json_array_append_new(list, describe_method(method));
	}
	return list;
}

static json_t *get_methods(const struct kw_args *args, struct kw_error *err)
{
	json_t *names = json_array();
	const struct kw_rpc_method *method;

	for (size_t i = 0; (method = kw_rpc_method_at(i)); i++) {
		if (!kw_rpc_is_allowed(method) ||
		    (kw_arg_bool(args, "current") && !kw_rpc_is_callable_now(method)))
			continue;
		append_words(names, method->name);
		if (kw_arg_bool(args, "include_aliases"))
			append_words(names, method->aliases);
	}
	return names;
}

static const struct kw_rpc_param get_params[] = {
	{"current", KW_PARAM_BOOL, "-c", .help = "Only those that can be called in this state"},
	{"include_aliases", KW_PARAM_BOOL, "-i", .help = "Their older names too"},
	{0},
};

static const struct kw_rpc_param describe_methods_params[] = {
	{"name", KW_PARAM_STRING, "#1", .help = "Only the method with this name or alias"},
	{0},
};

static const struct kw_rpc_param check_params[] = {
	{"method", KW_PARAM_STRING, "#1", .help = "The method", .required = true},
	{"params", KW_PARAM_OBJECT, "#2", .help = "Its parameters, as JSON"},
	{0},
};

static const struct kw_rpc_method describing_methods[] = {
	{
		.name = "rpc_check_call",
		.help = "Check a call's parameters against their description, without running it",
		.params = check_params,
		.state = KW_RPC_ANY_STATE,
		.is_read_only = true,
		.handler = check_call,
	},
	{
		.name = "rpc_get_methods",
		.aliases = "get_rpc_methods",
		.help = "List the methods",
		.result = "An array of names",
		.params = get_params,
		.state = KW_RPC_ANY_STATE,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_methods,
	},
	{
		.name = "rpc_describe_methods",
		.help = "Describe the methods and their parameters",
		.result =
			"`[{name, aliases?, hidden_aliases?, help, result?, state, output, params: "
			"[{name, type, help, use?, required?, default?, min?, max?, choices?, "
			"cli?, members?}]}]`",
		.params = describe_methods_params,
		.state = KW_RPC_ANY_STATE,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = describe_methods,
	},
};

KW_RPC_REGISTER(describing_methods)

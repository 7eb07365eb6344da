/* A plugin's RPC methods: checking their descriptions, and translating them into ours. */
#include "plugin/internal.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct method {
	struct kw_rpc_method own;
	const struct keelway_method *described;
	struct kw_rpc_param *params;
};

struct kw_plugin_methods {
	size_t count;
	struct method list[];
};

static const enum kw_param_type param_types[] = {
	[KEELWAY_PARAM_STRING] = KW_PARAM_STRING,
	[KEELWAY_PARAM_BOOL] = KW_PARAM_BOOL,
	[KEELWAY_PARAM_UINT] = KW_PARAM_UINT,
	[KEELWAY_PARAM_UUID] = KW_PARAM_UUID,
	[KEELWAY_PARAM_STRINGS] = KW_PARAM_STRINGS,
	[KEELWAY_PARAM_STRING_MAP] = KW_PARAM_STRING_MAP,
};

static const enum kw_rpc_output outputs[] = {
	[KEELWAY_PRINT_NOTHING] = KW_PRINT_NOTHING,
	[KEELWAY_PRINT_JSON] = KW_PRINT_JSON,
	[KEELWAY_PRINT_STRING] = KW_PRINT_STRING,
};

/* Descriptions. A mistake in one is found now, and not by the first user to call the method. */

#define NAME "[a-z]*([a-z0-9_])"
#define CLI_FORM "@(#[1-9]|-[a-gi-zA-Z]|--[a-z]*([a-z0-9_-]))"
/* rpc.py would never send these. */
#define CLIENT_COMMANDS "@(save|load)?(_subsystem)_config"
#define MAX_PARAM_NAME_LENGTH 60
#define MAX_ALIASES_LENGTH 255

static bool matches(const char *text, const char *pattern)
{
	return fnmatch(pattern, text, FNM_EXTMATCH) == 0;
}

static int check_default(const struct kw_rpc_param *param, struct kw_error *err)
{
	const struct kw_rpc_param alone[] = {*param, {0}};
	const struct kw_rpc_method method = {.name = "a default", .params = alone};
	json_error_t error;
	json_t *value =
		kw_json_parse(param->fallback, strlen(param->fallback), JSON_DECODE_ANY, &error);

	if (!value)
		return kw_fail(err, -EINVAL, "fallback is not JSON: %s", error.text);

	json_t *params = json_pack("{s:o}", param->name, value);
	int status = kw_rpc_check(&method, params, err);

	json_decref(params);
	if (status != 0)
		kw_error_prefix(err, "fallback");
	return status;
}

static int translate_param(struct kw_rpc_param *own, const struct keelway_param *param,
			   struct kw_error *err)
{
	if (!matches(param->name, NAME) || strlen(param->name) > MAX_PARAM_NAME_LENGTH)
		return kw_fail(err, -EINVAL,
			       "a name is up to %d lower-case letters, digits and underscores",
			       MAX_PARAM_NAME_LENGTH);
	if (param->type >= KW_COUNT_OF(param_types))
		return kw_fail(err, -EINVAL, "there is no type %u", param->type);
	if (param->cli && !matches(param->cli, "?(" CLI_FORM "*( " CLI_FORM "))"))
		return kw_fail(err, -EINVAL,
			       "cli is '%s', but takes forms like #1, -b and --size, and not -h",
			       param->cli);
	*own = (struct kw_rpc_param){
		.name = param->name,
		.type = param_types[param->type],
		.cli = param->cli,
		.help = param->help,
		.required = param->required,
		.fallback = param->fallback,
		.min = param->min,
		.max = param->max,
		.choices = param->choices,
	};
	return param->fallback ? check_default(own, err) : 0;
}

static bool has_param(const struct kw_rpc_param *params, const char *name)
{
	while (params->name && strcmp(params->name, name) != 0)
		params++;
	return params->name != NULL;
}

static int translate_params(struct method *method, struct kw_error *err)
{
	const struct keelway_param *params = method->described->params;
	size_t count = 0;

	while (params && params[count].name)
		count++;
	method->params = calloc(count + 1, sizeof(*method->params));
	if (!method->params)
		return kw_fail(err, -ENOMEM, "no memory for its parameters");
	for (size_t i = 0; i < count; i++) {
		if (has_param(method->params, params[i].name))
			return kw_fail(err, -EINVAL, "it has two parameters '%s'", params[i].name);
		if (translate_param(&method->params[i], &params[i], err) != 0) {
			kw_error_prefix(err, "parameter '%s'", params[i].name);
			return -1;
		}
	}
	return 0;
}

static const struct method *method_of(const struct kw_args *args)
{
	return KW_CONTAINER_OF(kw_args_method(args), struct method, own);
}

static json_t *handle(const struct kw_args *args, struct kw_error *err)
{
	return method_of(args)->described->handler((const struct keelway_call *)args,
						   kw_public_error(err));
}

static bool answers_to(const struct kw_rpc_method *method, const char *name)
{
	char pattern[MAX_ALIASES_LENGTH + sizeof("?(* )?( *)")];

	snprintf(pattern, sizeof(pattern), "?(* )%s?( *)", name);
	return strcmp(method->name, name) == 0 ||
	       (method->aliases && matches(method->aliases, pattern));
}

static int check_name(const struct kw_plugin_methods *methods, const char *name,
		      struct kw_error *err)
{
	bool is_taken = kw_rpc_find(name) || matches(name, CLIENT_COMMANDS);

	if (!matches(name, NAME))
		return kw_fail(err, -EINVAL,
			       "a name is lower-case letters, digits and underscores");
	for (size_t i = 0; i < methods->count; i++)
		is_taken |= answers_to(&methods->list[i].own, name);
	return is_taken ? kw_fail(err, -EEXIST, "the name is taken; give it another") : 0;
}

static int check_aliases(const struct kw_plugin_methods *methods, const char *aliases,
			 struct kw_error *err)
{
	char copy[MAX_ALIASES_LENGTH + 1];
	char *rest = copy;

	if (snprintf(copy, sizeof(copy), "%s", aliases) > MAX_ALIASES_LENGTH)
		return kw_fail(err, -EINVAL, "its aliases are over %d bytes", MAX_ALIASES_LENGTH);
	while (rest) {
		const char *alias = strsep(&rest, " ");

		if (check_name(methods, alias, err) != 0) {
			kw_error_prefix(err, "alias '%s'", alias);
			return -1;
		}
	}
	return 0;
}

static int add_method(struct kw_plugin_methods *methods, const struct keelway_method *described,
		      struct kw_error *err)
{
	if (check_name(methods, described->name, err) != 0 ||
	    (described->aliases && check_aliases(methods, described->aliases, err) != 0))
		return -1;
	if (!described->handler)
		return kw_fail(err, -EINVAL, "it has no handler");
	if (described->output >= KW_COUNT_OF(outputs))
		return kw_fail(err, -EINVAL, "there is no output %u", described->output);
	if (methods->count == kw_rpc_room())
		return kw_fail(err, -ENOSPC, "there are too many methods; load fewer plugins");

	struct method *method = &methods->list[methods->count++];

	method->described = described;
	if (translate_params(method, err) != 0)
		return -1;
	method->own = (struct kw_rpc_method){
		.name = described->name,
		.aliases = described->aliases,
		.help = described->help,
		.result = described->result,
		.params = method->params,
		.output = outputs[described->output],
		.handler = handle,
	};
	return 0;
}

struct kw_plugin_methods *kw_plugin_methods_create(const struct keelway_method *described,
						   struct kw_error *err)
{
	size_t count = 0;

	while (described && described[count].name)
		count++;

	struct kw_plugin_methods *methods =
		calloc(1, sizeof(*methods) + count * sizeof(methods->list[0]));

	if (!methods) {
		kw_error_set(err, -ENOMEM, "no memory for its methods");
		return NULL;
	}
	for (size_t i = 0; i < count; i++) {
		if (add_method(methods, &described[i], err) != 0) {
			kw_error_prefix(err, "method '%s'", described[i].name);
			kw_plugin_methods_destroy(methods);
			return NULL;
		}
	}
	return methods;
}

void kw_plugin_methods_register(const struct kw_plugin_methods *methods)
{
	for (size_t i = 0; i < methods->count; i++)
		kw_rpc_register(&methods->list[i].own, 1);
}

void kw_plugin_methods_destroy(struct kw_plugin_methods *methods)
{
	for (size_t i = 0; i < methods->count; i++)
		free(methods->list[i].params);
	free(methods);
}

/* Calls */

bool kw_call_has_param(const struct keelway_call *call, const char *name)
{
	return has_param(method_of(kw_call_args(call))->params, name);
}

const char *kw_call_param_of(const struct keelway_call *call, const char *value)
{
	const struct kw_rpc_param *param = method_of(kw_call_args(call))->params;

	while (param->name && keelway_arg_string(call, param->name) != value)
		param++;
	return param->name;
}

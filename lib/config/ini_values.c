/* Turns the values of INI keys into RPC parameters. */
#include "config/ini.h"
#include "spec/transport_id.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MAX_COPIES 65536
#define MAX_MIB (INT64_MAX / (int64_t)KW_MIB)

/* Steals `value`. */
static int put(json_t *object, const char *name, json_t *value, struct kw_error *err)
{
	const char *dot = strchr(name, '.');

	if (dot) {
		size_t length = dot - name;

		if (!json_object_getn(object, name, length))
			json_object_setn_new(object, name, length, json_object());
		object = json_object_getn(object, name, length);
		name = dot + 1;
	}
	return json_object_set_new(object, name, value) == 0 ? 0 : kw_config_no_memory(err);
}

static int put_text(json_t *object, const char *name, const char *text, size_t length,
		    struct kw_error *err)
{
	json_t *value = json_stringn(text, length);

	if (!value)
		return kw_fail(err, -EINVAL, "this is not UTF-8; save the file as UTF-8");
	return put(object, name, value, err);
}

static int put_number(json_t *object, const char *name, const char *text, int64_t max,
		      struct kw_error *err)
{
	char *end;
	unsigned long long number = strtoull(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);

	if (!isdigit((unsigned char)text[0]) || *end != '\0')
		return kw_fail(err, -EINVAL,
			       "'%.64s' is not a whole number; write digits alone, with no sign, "
			       "unit or separator",
			       text);
	if (number > (uint64_t)max)
		return kw_fail(err, -EINVAL, "%.64s is too large; the most is %lld", text,
			       (long long)max);
	return put(object, name, json_integer((json_int_t)number), err);
}

static int put_bool(json_t *object, const char *name, const char *text, struct kw_error *err)
{
	static const char *const words[] = {"No", "Yes", "N", "Y", "False", "True"};

	for (size_t i = 0; i < KW_COUNT_OF(words); i++) {
		if (strcasecmp(text, words[i]) == 0)
			return put(object, name, json_boolean(i % 2), err);
	}
	return kw_fail(err, -EINVAL, "'%.64s' is neither Yes nor No", text);
}

static int put_transport_id(json_t *call, const char *text, struct kw_error *err)
{
	json_t *params = json_object_get(call, "params");
	struct kw_transport_id id;

	if (kw_transport_id_parse(&id, text, err) != 0 ||
	    put(call, "may_be_absent", json_boolean(strcasecmp(id.trtype, "PCIe") == 0), err) != 0)
		return -1;

	/* The method refuses by name those that it does not take. */
	const char *const fields[][2] = {
		{"trtype", id.trtype},	       {"adrfam", id.adrfam},
		{"traddr", id.traddr},	       {"trsvcid", id.trsvcid},
		{"subnqn", id.subnqn},	       {"hostnqn", id.hostnqn},
		{"hostaddr", id.hostaddr},     {"hostsvcid", id.hostsvcid},
		{"priority", id.priority},     {"ns", id.ns},
		{"alt_traddr", id.alt_traddr},
	};

	for (size_t i = 0; i < KW_COUNT_OF(fields); i++) {
		size_t length = strlen(fields[i][1]);

		if (length > 0 && put_text(params, fields[i][0], fields[i][1], length, err) != 0)
			return -1;
	}
	return 0;
}

static int put_prchk(json_t *params, const char *text, struct kw_error *err)
{
	bool reftag = strcasestr(text, "reftag");
	bool guard = strcasestr(text, "guard");

	if (strncasecmp(text, "prchk", strlen("prchk")) != 0 || (!reftag && !guard))
		return kw_fail(err, -EINVAL,
			       "'%.64s' is not prchk:reftag, prchk:guard or prchk:reftag|guard",
			       text);
	if (put(params, "prchk_reftag", json_boolean(reftag), err) != 0)
		return -1;
	return put(params, "prchk_guard", json_boolean(guard), err);
}

static int put_address(json_t *params, const char *text, struct kw_error *err)
{
	bool ipv6 = text[0] == '[';
	const char *host = text + ipv6;
	size_t length = strcspn(host, ipv6 ? "]" : ":");
	const char *colon = host + length + (host[length] == ']');

	if (length == 0 || colon[0] != ':' || colon[1] == '\0' || strchr(colon + 1, ':'))
		return kw_fail(err, -EINVAL, "'%.64s' is not ADDRESS:PORT or [IPV6 ADDRESS]:PORT",
			       text);
	if (put(params, "listen_address.adrfam", json_string(ipv6 ? "IPv6" : "IPv4"), err) != 0 ||
	    put_text(params, "listen_address.traddr", host, length, err) != 0)
		return -1;
	return put_text(params, "listen_address.trsvcid", colon + 1, strlen(colon + 1), err);
}

static int put_portal(json_t *params, const char *text, struct kw_error *err)
{
	const char *end = strchrnul(text, '@');
	const char *colon = text + strcspn(text, text[0] == '[' ? "]@" : ":@");

	colon += *colon == ']';
	if (colon == text || (colon < end && (*colon != ':' || strchr(colon + 1, ':'))))
		return kw_fail(err, -EINVAL,
			       "'%.64s' is not ADDRESS[:PORT], with an IPv6 address in brackets",
			       text);
	if (put_text(params, "host", text, colon - text, err) != 0)
		return -1;
	if (colon == end)
		return put(params, "port", json_string("3260"), err);
	return put_text(params, "port", colon + 1, end - colon - 1, err);
}

static int put_chap(json_t *params, const char *text, struct kw_error *err)
{
	bool is_mutual = strcasecmp(text, "Mutual") == 0;

	if (is_mutual && put(params, "mutual_chap", json_true(), err) != 0)
		return -1;
	if (is_mutual || strcasecmp(text, "CHAP") == 0)
		return put(params, "require_chap", json_true(), err);
	if (strcasecmp(text, "None") == 0)
		return put(params, "disable_chap", json_true(), err);
	if (strcasecmp(text, "Auto") == 0)
		return 0;
	return kw_fail(err, -EINVAL, "'%.64s' is not None, Auto, CHAP or Mutual", text);
}

static int put_digest(json_t *params, const char *text, struct kw_error *err)
{
	if (strcasecmp(text, "Header") == 0)
		return put(params, "header_digest", json_true(), err);
	if (strcasecmp(text, "Data") == 0)
		return put(params, "data_digest", json_true(), err);
	if (strcasecmp(text, "Auto") == 0)
		return 0;
	return kw_fail(err, -EINVAL, "'%.64s' is not Auto, Header or Data", text);
}

/* None gives 0, which the methods refuse where they need a group. */
static int put_tag(json_t *params, const struct kw_ini_field *field, const char *text,
		   struct kw_error *err)
{
	size_t length = strlen(field->section);

	if (strcasecmp(text, "None") == 0)
		return put(params, field->param, json_integer(0), err);
	if (strncasecmp(text, field->section, length) != 0 || !isdigit((unsigned char)text[length]))
		return kw_fail(err, -EINVAL, "'%.64s' is not %s and a number, as in %s1", text,
			       field->section, field->section);
	return put_number(params, field->param, text + length, INT32_MAX, err);
}

int kw_ini_store(json_t *call, const struct kw_ini_field *field, const char *text,
		 struct kw_error *err)
{
	json_t *params = json_object_get(call, "params");

	switch (field->type) {
	case KW_INI_NUMBER:
		return put_number(params, field->param, text, INT64_MAX, err);
	case KW_INI_BOOL:
		return put_bool(params, field->param, text, err);
	case KW_INI_TRANSPORT_ID:
		return put_transport_id(call, text, err);
	case KW_INI_PRCHK:
		return put_prchk(params, text, err);
	case KW_INI_ADDRESS:
		return put_address(params, text, err);
	case KW_INI_LABEL:
		return 0;
	case KW_INI_PORTAL:
		return put_portal(params, text, err);
	case KW_INI_CHAP:
		return put_chap(params, text, err);
	case KW_INI_DIGEST:
		return put_digest(params, text, err);
	case KW_INI_TAG:
	case KW_INI_OWN_TAG:
		return put_tag(params, field, text, err);
	/* These three wait in the call for kw_ini_emit(). */
	case KW_INI_MIB:
		return put_number(call, "mib", text, MAX_MIB, err);
	case KW_INI_COPIES:
		return put_number(call, "copies", text, MAX_COPIES, err);
	case KW_INI_SWITCH:
		return put_bool(call, "wanted", text, err);
	default:
		return put_text(params, field->param, text, strlen(text), err);
	}
}

static int emit_copies(json_t *calls, json_t *call, json_int_t count, const char *section,
		       struct kw_error *err)
{
	for (int i = 0; i < count; i++) {
		json_t *copy = json_deep_copy(call);

		if (json_array_append_new(calls, copy) != 0)
			return kw_config_no_memory(err);
		if (put(copy, "params.name", json_sprintf("%s%d", section, i), err) != 0)
			return -1;
	}
	return 0;
}

int kw_ini_emit(json_t *calls, json_t *call, const char *section, struct kw_error *err)
{
	json_t *params = json_object_get(call, "params");
	json_t *mib = json_object_get(call, "mib");
	json_t *copies = json_object_get(call, "copies");

	if (json_is_false(json_object_get(call, "wanted")))
		return 0;
	if (mib) {
		json_int_t bytes = json_integer_value(mib) * (json_int_t)KW_MIB;
		/* The method refuses a block size of zero. */
		json_int_t block_size = json_integer_value(json_object_get(params, "block_size"));

		if (put(params, "num_blocks", json_integer(bytes / KW_MAX(block_size, 1)), err) !=
		    0)
			return -1;
	}
	if (copies)
		return emit_copies(calls, call, json_integer_value(copies), section, err);
	return json_array_append(calls, call) == 0 ? 0 : kw_config_no_memory(err);
}

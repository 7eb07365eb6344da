#include "spec/transport_id.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <uuid/uuid.h>

#define BLANKS " \t\r\n"
#define DATED_PREFIX_LENGTH (sizeof("nqn.2016-06.") - 1)
#define UUID_PREFIX "nqn.2014-08.org.nvmexpress:uuid:"

static bool is_printable_utf8(const char *text)
{
	for (const unsigned char *next = (const unsigned char *)text; *next;) {
		size_t length = kw_utf8_length(next);

		if (length == 0 || *next < ' ' || *next == 0x7f)
			return false;
		next += length;
	}
	return true;
}

static bool has_dated_prefix(const char *nqn)
{
	static const char shape[] = "nqn.####-##.";

	for (size_t i = 0; i < DATED_PREFIX_LENGTH; i++) {
		if (shape[i] == '#' ? !isdigit((unsigned char)nqn[i]) : nqn[i] != shape[i])
			return false;
	}
	return true;
}

/* Real hosts have names with a one-label domain, or with no colon, so those pass. */
static const char *find_nqn_problem(const char *nqn, bool free_form)
{
	uuid_t uuid;

	if (strlen(nqn) > KW_NQN_MAX)
		return "it is longer than 223 bytes";
	if (!is_printable_utf8(nqn))
		return "it has control characters, or is not UTF-8";
	if (free_form)
		return *nqn ? NULL : "it is empty";
	if (!has_dated_prefix(nqn))
		return "it does not begin with 'nqn.YYYY-MM.'";
	if (!isalnum((unsigned char)nqn[DATED_PREFIX_LENGTH]))
		return "a reversed domain name must follow the date";
	if (strncmp(nqn, UUID_PREFIX, strlen(UUID_PREFIX)) == 0 &&
	    uuid_parse(nqn + strlen(UUID_PREFIX), uuid) != 0)
		return "a UUID must follow 'uuid:'";
	return NULL;
}

int kw_nqn_check(const char *nqn, bool free_form, struct kw_error *err)
{
	const char *problem = find_nqn_problem(nqn, free_form);

	if (problem)
		return kw_fail(err, -EINVAL,
			       "'%.256s' is not an NQN, such as nqn.2016-06.io.spdk:cnode1: %s",
			       nqn, problem);
	return 0;
}

#define KEY(name) \
	{#name, offsetof(struct kw_transport_id, name), sizeof(((struct kw_transport_id *)0)->name)}

static const struct key {
	const char *name;
	size_t offset;
	size_t size;
} keys[] = {
	KEY(trtype),   KEY(adrfam),    KEY(traddr),	KEY(trsvcid), KEY(subnqn),   KEY(hostnqn),
	KEY(hostaddr), KEY(hostsvcid), KEY(alt_traddr), KEY(ns),      KEY(priority),
};

static int parse_pair(struct kw_transport_id *id, const char *pair, int length,
		      struct kw_error *err)
{
	int key_length = (int)strcspn(pair, ":=");
	int value_length = length - key_length - 1;

	if (value_length <= 0)
		return kw_fail(err, -EINVAL, "'%.*s' in the transport ID is not key:value", length,
			       pair);
	for (const struct key *key = keys; key < keys + KW_COUNT_OF(keys); key++) {
		char *field = (char *)id + key->offset;

		if (strncasecmp(key->name, pair, key_length) != 0 || key->name[key_length] != '\0')
			continue;
		if ((size_t)value_length >= key->size)
			return kw_fail(err, -EINVAL,
				       "%s in the transport ID is longer than %zu bytes", key->name,
				       key->size - 1);
		memcpy(field, pair + key_length + 1, value_length);
		field[value_length] = '\0';
		return 0;
	}
	kw_log(KW_LOG_WARNING, "skipping the unknown key '%.*s' in a transport ID", key_length,
	       pair);
	return 0;
}

int kw_transport_id_parse(struct kw_transport_id *id, const char *text, struct kw_error *err)
{
	memset(id, 0, sizeof(*id));
	for (text += strspn(text, BLANKS); *text; text += strspn(text, BLANKS)) {
		int length = (int)strcspn(text, BLANKS);

		if (parse_pair(id, text, length, err) < 0)
			return -1;
		text += length;
	}
	return 0;
}

int kw_adrfam_parse(const char *adrfam, int *family, struct kw_error *err)
{
	if (!adrfam || adrfam[0] == '\0')
		*family = AF_UNSPEC;
	else if (strcasecmp(adrfam, "IPv4") == 0)
		*family = AF_INET;
	else if (strcasecmp(adrfam, "IPv6") == 0)
		*family = AF_INET6;
	else
		return kw_fail(err, -EINVAL, "adrfam '%s' is not supported: use IPv4 or IPv6",
			       adrfam);
	return 0;
}

const char *kw_adrfam_name(int family)
{
	return family == AF_INET6 ? "IPv6" : "IPv4";
}

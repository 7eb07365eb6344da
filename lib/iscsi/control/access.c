/* Which initiator may log in to which node. */
#include "iscsi/control/control.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

struct netmask {
	int family; /* AF_UNSPEC matches every address. */
	unsigned long bits;
	uint8_t bytes[16];
};

static bool is_any(const char *text)
{
	return strcasecmp(text, "ANY") == 0 || strcasecmp(text, "ALL") == 0;
}

static bool parse_netmask(const char *text, struct netmask *mask)
{
	char host[INET6_ADDRSTRLEN];
	const char *slash = strchrnul(text, '/');
	size_t length = (size_t)(slash - text);
	size_t bracket = length >= 2 && text[0] == '[' && slash[-1] == ']';

	*mask = (struct netmask){.family = AF_UNSPEC};
	if (is_any(text))
		return true;
	length -= 2 * bracket;
	if (length >= sizeof(host))
		return false;
	memcpy(host, text + bracket, length);
	host[length] = '\0';
	mask->family = strchr(host, ':') ? AF_INET6 : AF_INET;

	unsigned long most = mask->family == AF_INET6 ? 128 : 32;

	if (*slash && (!slash[1] || slash[1 + strspn(slash + 1, "0123456789")]))
		return false;
	mask->bits = *slash ? strtoul(slash + 1, NULL, 10) : most;
	return mask->bits <= most && inet_pton(mask->family, host, mask->bytes) == 1;
}

bool kw_iscsi_is_netmask(const char *text)
{
	struct netmask mask;

	return parse_netmask(text, &mask);
}

static bool covers(const struct netmask *mask, const union kw_address *peer)
{
	const uint8_t *bytes = mask->family == AF_INET6 ? peer->v6.sin6_addr.s6_addr
							: (const uint8_t *)&peer->v4.sin_addr;
	size_t whole = mask->bits / 8;
	unsigned int rest = mask->bits % 8;

	if (mask->family != peer->any.sa_family)
		return mask->family == AF_UNSPEC;
	return memcmp(bytes, mask->bytes, whole) == 0 &&
	       (rest == 0 || (bytes[whole] ^ mask->bytes[whole]) >> (8 - rest) == 0);
}

static bool has_address(json_t *group, const union kw_address *peer)
{
	struct netmask mask;
	size_t index;
	json_t *entry;

	json_array_foreach(json_object_get(group, "netmasks"), index, entry) {
		if (parse_netmask(json_string_value(entry), &mask) && covers(&mask, peer))
			return true;
	}
	return false;
}

enum verdict {
	UNNAMED,
	ALLOWED,
	DENIED
};

/* A denial by name wins wherever it stands. Otherwise the first match does, as in SPDK. */
static enum verdict judge_name(json_t *group, const char *initiator, bool *is_banned)
{
	enum verdict verdict = UNNAMED;
	size_t index;
	json_t *entry;

	json_array_foreach(json_object_get(group, "initiators"), index, entry) {
		const char *name = json_string_value(entry);
		bool denies = name[0] == '!';
		bool is_named = strcasecmp(name + denies, initiator) == 0;

		*is_banned |= denies && is_named;
		if (verdict == UNNAMED && (is_named || is_any(name + denies)))
			verdict = denies ? DENIED : ALLOWED;
	}
	return verdict;
}

bool kw_iscsi_allows(const struct kw_iscsi_object *node, uint32_t portal_tag, const char *initiator,
		     const union kw_address *peer)
{
	enum verdict first = UNNAMED;
	bool is_banned = false;
	size_t index;
	json_t *map;

	json_array_foreach(json_object_get(node->params, "pg_ig_maps"), index, map) {
		if (kw_iscsi_number(map, "pg_tag") != portal_tag)
			continue;

		json_t *group =
			kw_iscsi_group(KW_ISCSI_INITIATOR_GROUP, kw_iscsi_number(map, "ig_tag"))
				->params;
		enum verdict verdict = judge_name(group, initiator, &is_banned);

		if (first == UNNAMED && (verdict == DENIED || !peer || has_address(group, peer)))
			first = verdict;
	}
	return first == ALLOWED && !is_banned;
}

json_t *kw_iscsi_secret(uint32_t group_tag, const char *user)
{
	const struct kw_iscsi_object *group = kw_iscsi_group(KW_ISCSI_AUTH_GROUP, group_tag);
	json_t *secrets = group ? json_object_get(group->params, "secrets") : NULL;
	size_t index;
	json_t *entry;

	json_array_foreach(secrets, index, entry) {
		if (strcmp(kw_iscsi_string(entry, "user"), user) == 0)
			return entry;
	}
	return NULL;
}

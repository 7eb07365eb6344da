/* The hashes and groups, and which of them and which keys an end may use. */
#include "dhchap/internal.h"

#include <errno.h>
#include <string.h>

struct algorithm {
	const char *name;
	size_t bits;
};

/* By identifier, which is also by strength. The names are OpenSSL's too. */
static const struct algorithm hashes[KW_DHCHAP_HASH_LAST + 1] = {
	{NULL, 0},
	{"sha256", 256},
	{"sha384", 384},
	{"sha512", 512},
};

static const struct algorithm groups[KW_DHCHAP_GROUP_LAST + 1] = {
	{"null", 0},	     {"ffdhe2048", 2048}, {"ffdhe3072", 3072},
	{"ffdhe4096", 4096}, {"ffdhe6144", 6144}, {"ffdhe8192", 8192},
};

const char *kw_dhchap_hash_name(uint8_t hash)
{
	return hash < KW_COUNT_OF(hashes) ? hashes[hash].name : NULL;
}

const char *kw_dhchap_group_name(uint8_t group)
{
	return group < KW_COUNT_OF(groups) ? groups[group].name : NULL;
}

size_t kw_dhchap_hash_length(uint8_t hash)
{
	return hashes[hash].bits / 8;
}

size_t kw_dhchap_value_length(uint8_t group)
{
	return groups[group].bits / 8;
}

bool kw_dhchap_allows_hash(const struct kw_dhchap *chap, uint8_t hash)
{
	return kw_dhchap_hash_name(hash) && !(chap->credentials.policy.barred_hashes >> hash & 1);
}

bool kw_dhchap_allows_group(const struct kw_dhchap *chap, uint8_t group)
{
	return kw_dhchap_group_name(group) &&
	       !(chap->credentials.policy.barred_groups >> group & 1);
}

static int parse_list(const struct kw_args *args, const char *param, const struct algorithm *known,
		      size_t known_count, uint8_t *barred, struct kw_error *err)
{
	json_t *names = kw_arg_json(args, param);
	const char *example = known[known_count - 1].name;

	if (!names)
		return 0;
	if (json_array_size(names) == 0)
		return kw_fail(err, KW_RPC_INVALID_PARAMS,
			       "%s is empty; name at least one, such as %s", param, example);
	*barred = UINT8_MAX;
	for (size_t i = 0; i < json_array_size(names); i++) {
		const char *name = json_string_value(json_array_get(names, i));
		size_t id = 0;

		while (id < known_count && (!known[id].name || strcmp(known[id].name, name) != 0))
			id++;
		if (id == known_count)
			return kw_fail(err, KW_RPC_INVALID_PARAMS,
				       "%s: '%.40s' is unknown; the names are like %s", param, name,
				       example);
		*barred &= ~(1U << id);
	}
	return 0;
}

int kw_dhchap_policy_arg(const struct kw_args *args, struct kw_dhchap_policy *policy,
			 struct kw_error *err)
{
	if (parse_list(args, "dhchap_digests", hashes, KW_COUNT_OF(hashes), &policy->barred_hashes,
		       err) < 0)
		return -1;
	return parse_list(args, "dhchap_dhgroups", groups, KW_COUNT_OF(groups),
			  &policy->barred_groups, err);
}

int kw_dhchap_keys_arg(const struct kw_args *args, struct kw_dhchap_credentials *credentials,
		       struct kw_error *err)
{
	if (kw_key_arg(args, "dhchap_key", KW_SECRET_DHCHAP, &credentials->key, err) < 0)
		return -1;
	return kw_key_arg(args, "dhchap_ctrlr_key", KW_SECRET_DHCHAP, &credentials->ctrlr_key, err);
}

void kw_dhchap_credentials_copy(struct kw_dhchap_credentials *copy,
				const struct kw_dhchap_credentials *credentials)
{
	*copy = *credentials;
	kw_key_hold(copy->key);
	kw_key_hold(copy->ctrlr_key);
}

void kw_dhchap_credentials_release(struct kw_dhchap_credentials *credentials)
{
	kw_key_release(credentials->key);
	kw_key_release(credentials->ctrlr_key);
	credentials->key = NULL;
	credentials->ctrlr_key = NULL;
}

void kw_dhchap_replace_keys(struct kw_dhchap_credentials *credentials,
			    const struct kw_dhchap_credentials *keys)
{
	kw_dhchap_credentials_release(credentials);
	credentials->key = kw_key_hold(keys->key);
	credentials->ctrlr_key = kw_key_hold(keys->ctrlr_key);
}

int kw_dhchap_check_keys(const struct kw_key *key, const struct kw_key *ctrlr_key,
			 struct kw_error *err)
{
	if (ctrlr_key && !key)
		return kw_fail(err, -EINVAL,
			       "dhchap_ctrlr_key needs dhchap_key: a controller authenticates "
			       "only to a host that has");
	return 0;
}

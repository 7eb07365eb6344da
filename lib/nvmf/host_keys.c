/* The keys that a subsystem has for one of its hosts. */
#include "nvmf/target.h"

static const struct {
	const char *param;
	enum kw_secret_kind kind;
} roles[KW_HOST_KEY_ROLES] = {
	[KW_HOST_DHCHAP_KEY] = {"dhchap_key", KW_SECRET_DHCHAP},
	[KW_HOST_DHCHAP_CTRLR_KEY] = {"dhchap_ctrlr_key", KW_SECRET_DHCHAP},
	[KW_HOST_PSK] = {"psk", KW_SECRET_TLS},
};

int kw_host_key_arg(const struct kw_args *args, enum kw_host_key_role role,
		    struct kw_host_keys *keys, struct kw_error *err)
{
	kw_key_release(keys->of[role]);
	if (kw_key_arg(args, roles[role].param, roles[role].kind, &keys->of[role], err) == 0)
		return 0;
	err->code = KW_RPC_INVALID_PARAMS;
	return -1;
}

void kw_host_keys_copy(struct kw_host_keys *copy, const struct kw_host_keys *keys)
{
	for (unsigned int role = 0; role < KW_HOST_KEY_ROLES; role++)
		copy->of[role] = kw_key_hold(keys->of[role]);
}

void kw_host_keys_release(struct kw_host_keys *keys)
{
	for (unsigned int role = 0; role < KW_HOST_KEY_ROLES; role++) {
		kw_key_release(keys->of[role]);
		keys->of[role] = NULL;
	}
}

json_t *kw_host_keys_describe(json_t *object, const struct kw_host_keys *keys)
{
	for (unsigned int role = 0; role < KW_HOST_KEY_ROLES; role++) {
		const char *name = kw_key_name(keys->of[role]);

		if (name && json_object_set_new(object, roles[role].param, json_string(name)) < 0) {
			json_decref(object);
			return NULL;
		}
	}
	return object;
}

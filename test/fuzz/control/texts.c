/* The parsers of what a parameter's text may hold. What one takes, it takes again when printed. */
#include "control.h"
#include "keyring/keyring.h"
#include "net/net.h"
#include "pci/pci.h"
#include "spec/transport_id.h"

/* Each is false after a refusal. */

static bool check_core_mask(const char *text, struct kw_error *err)
{
	char printed[CPU_SETSIZE / 4 + 1];
	cpu_set_t cpus;
	cpu_set_t again;

	if (kw_cpuset_parse(text, &cpus, err) != 0)
		return false;
	kw_cpuset_format(&cpus, printed, sizeof(printed));
	fuzz_require(kw_cpuset_parse(printed, &again, err) == 0 && CPU_EQUAL(&cpus, &again));
	return true;
}

static bool check_address(const char *host, const char *port, struct kw_error *err)
{
	char printed[KW_ADDRESS_TEXT_SIZE];
	union kw_address address;
	union kw_address again;

	if (kw_address_parse(&address, host, port, err) != 0)
		return false;
	kw_address_format(&address, printed);

	char *colon = strrchr(printed, ':');

	*colon = '\0';
	require_success(kw_address_parse(&again, printed, colon + 1, err) == 0, err);
	fuzz_require(kw_address_equal(&address, &again));
	return true;
}

static bool check_transport_id(const char *text, struct kw_error *err)
{
	struct kw_transport_id id;
	int family;

	if (kw_transport_id_parse(&id, text, err) != 0 ||
	    kw_adrfam_parse(id.adrfam, &family, err) != 0)
		return false;
	return check_address(id.traddr, id.trsvcid[0] ? id.trsvcid : NULL, err);
}

static bool check_nqn(const char *text, struct kw_error *err)
{
	if (kw_nqn_check(text, true, err) != 0) {
		fuzz_require(kw_nqn_check(text, false, err) != 0);
		return false;
	}

	/* It will be shown and saved. */
	json_t *string = json_string(text);

	fuzz_require(string && strlen(text) <= KW_NQN_MAX);
	json_decref(string);
	return kw_nqn_check(text, false, err) == 0;
}

static bool check_pci_address(const char *text, struct kw_error *err)
{
	char printed[KW_PCI_ADDRESS_SIZE];
	char again[KW_PCI_ADDRESS_SIZE];

	if (kw_pci_parse_address(text, printed, err) != 0)
		return false;
	fuzz_require(kw_pci_parse_address(printed, again, err) == 0 && strcmp(printed, again) == 0);
	return true;
}

static bool check_secret(const char *text, struct kw_error *err)
{
	enum kw_secret_kind kind = text[0] == 'N' ? KW_SECRET_TLS : KW_SECRET_DHCHAP;
	struct kw_secret secret;

	if (kw_secret_decode(&secret, kind, text, strlen(text), err) != 0)
		return false;
	fuzz_require(secret.length >= 32 && secret.length <= KW_SECRET_MAX);
	return true;
}

void check_texts(const uint8_t *data, size_t size)
{
	static bool (*const checks[])(const char *text, struct kw_error *err) = {
		check_core_mask, check_transport_id, check_nqn, check_pci_address, check_secret,
	};
	char *text = text_of(data, size);

	for (size_t i = 0; i < KW_COUNT_OF(checks); i++) {
		struct kw_error err = {0};

		if (!checks[i](text, &err))
			require_explanation(&err);
	}
	free(text);
}

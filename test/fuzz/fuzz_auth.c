/*
 * DH-HMAC-CHAP between our two ends with their messages changed on the way; the text of keys; TLS
 * identities; and the transport IDs that name their NQNs. An input's first byte says which.
 */
#include "dhchap/dhchap.h"
#include "fuzz.h"
#include "keyring/tls_psk.h"
#include "nvmf/transport.h"
#include "one_thread.h"

#include <ctype.h>
#include <openssl/evp.h>

#define HOST_NQN "nqn.2026-01.io.keelway:host"
#define SUBSYSTEM_NQN "nqn.2026-01.io.keelway:disk"
#define TLS_KEY "NVMeTLSkey-1:01:QEFCQ0RFRkdISUpLTE1OT1BRUlNUVVZXWFlaW1xdXl9YjiZe:"
#define IDENTITY_VERSIONS 2
#define MESSAGE_MAX 2048
#define TEXT_MAX 1024
#define ONLY_NULL_GROUP 0xfe
/* The larger groups take the same way, many times as slowly. */
#define ONLY_SMALL_GROUPS 0xfc

enum subject {
	SUBJECT_TRANSACTION,
	SUBJECT_KEY,
	SUBJECT_TLS_IDENTITY,
	SUBJECT_TLS_DERIVATION,
	SUBJECT_TRANSPORT_ID,
	SUBJECTS,
};

static struct kw_key *keys[3]; /* The last is NULL. */
static struct kw_psk genuine[IDENTITY_VERSIONS];

/* Flips bits of some bytes and may change the length, up to `size`. False if nothing changed. */
static bool tamper(struct fuzz_input *input, void *message, size_t *length, size_t size)
{
	uint8_t *bytes = message;
	size_t old_length = *length;
	uint8_t flipped[UINT8_MAX];
	bool has_changed = false;

	*length = (uint16_t)(old_length + fuzz_u16(input));
	*length = KW_MIN(*length, size);
	if (*length > old_length)
		memset(bytes + old_length, 0, *length - old_length);
	size_t offset = fuzz_u16(input);
	size_t count = fuzz_u8(input);

	fuzz_take(input, flipped, count);
	for (size_t i = 0; i < count && offset + i < *length; i++) {
		bytes[offset + i] ^= flipped[i];
		has_changed |= flipped[i] != 0;
	}
	return has_changed || *length != old_length;
}

/* Of the exact size, for a sanitizer to guard. */
static void *duplicate(const void *bytes, size_t length)
{
	void *copy = malloc(length);

	fuzz_require(copy);
	return memcpy(copy, bytes, length);
}

/* Transactions */

static void prepare(struct kw_dhchap *chap, struct fuzz_input *input)
{
	uint8_t choice = fuzz_u8(input);
	const struct kw_dhchap_credentials credentials = {
		.key = keys[(choice & 0xf) % KW_COUNT_OF(keys)],
		.ctrlr_key = keys[(choice >> 4) % KW_COUNT_OF(keys)],
		.policy.barred_hashes = fuzz_u8(input),
	};

	*chap = (struct kw_dhchap){.hostnqn = HOST_NQN, .subnqn = SUBSYSTEM_NQN};
	kw_dhchap_credentials_copy(&chap->credentials, &credentials);
	/* Seldom, as even the smallest group takes milliseconds. */
	chap->credentials.policy.barred_groups =
		fuzz_u8(input) == 'G' ? ONLY_SMALL_GROUPS : ONLY_NULL_GROUP;
}

/* True if the message was changed on its way. */
static bool deliver(struct kw_dhchap *from, struct kw_dhchap *to, struct fuzz_input *input)
{
	uint8_t bytes[MESSAGE_MAX];
	size_t length = from->message_length;

	memcpy(bytes, from->message, length);
	from->message_length = 0;
	bool was_changed = tamper(input, bytes, &length, sizeof(bytes));
	uint8_t *message = duplicate(bytes, length);

	if (to->is_host)
		kw_dhchap_host_take(to, message, length);
	else
		kw_dhchap_ctrlr_take(to, message, length);
	free(message);
	fuzz_require(to->step != KW_DHCHAP_FAILED || to->failure[0]);
	return was_changed;
}

static bool ends_agree(const struct kw_dhchap_credentials *host,
		       const struct kw_dhchap_credentials *ctrlr)
{
	const uint8_t hashes = 0x0e;

	return host->key && host->key == ctrlr->key &&
	       (!host->ctrlr_key || host->ctrlr_key == ctrlr->ctrlr_key) &&
	       ~(host->policy.barred_hashes | ctrlr->policy.barred_hashes) & hashes;
}

static void fuzz_transaction(struct fuzz_input *input)
{
	struct kw_dhchap host;
	struct kw_dhchap ctrlr;
	struct kw_dhchap *from = &host;
	struct kw_dhchap *to = &ctrlr;
	bool was_changed = false;

	prepare(&host, input);
	prepare(&ctrlr, input);
	kw_dhchap_host_begin(&host);
	while (from->message_length > 0 && to->step < KW_DHCHAP_DONE) {
		was_changed |= deliver(from, to, input);
		from = to;
		to = to == &host ? &ctrlr : &host;
	}
	/* No change to a message stands in for a key. */
	if (ctrlr.step == KW_DHCHAP_DONE)
		fuzz_require(ctrlr.credentials.key &&
			     ctrlr.credentials.key == host.credentials.key);
	if (host.step == KW_DHCHAP_DONE && host.credentials.ctrlr_key)
		fuzz_require(host.credentials.ctrlr_key == ctrlr.credentials.ctrlr_key);
	if (!was_changed)
		fuzz_require(ends_agree(&host.credentials, &ctrlr.credentials) ==
			     (host.step == KW_DHCHAP_DONE && ctrlr.step == KW_DHCHAP_DONE));
	kw_dhchap_end(&host);
	kw_dhchap_end(&ctrlr);
}

/* Keys */

static uint32_t crc32_of(const uint8_t *bytes, size_t length)
{
	uint32_t crc = UINT32_MAX;

	for (size_t bit = 0; bit < 8 * length; bit++)
		crc = crc >> 1 ^ ((crc ^ bytes[bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
	return ~crc;
}

static size_t encode(char *text, enum kw_secret_kind kind, const struct kw_secret *secret)
{
	uint32_t crc = crc32_of(secret->bytes, secret->length);
	uint8_t bytes[KW_SECRET_MAX + sizeof(crc)];
	uint8_t base64[2 * sizeof(bytes)];

	memcpy(bytes, secret->bytes, secret->length);
	memcpy(bytes + secret->length, &crc, sizeof(crc));
	EVP_EncodeBlock(base64, bytes, (int)(secret->length + sizeof(crc)));
	return snprintf(text, TEXT_MAX,
			"%s-1:%02u:%s:", kind == KW_SECRET_TLS ? "NVMeTLSkey" : "DHHC",
			secret->hash, (const char *)base64);
}

/* A secret has one spelling, but for blanks behind it. */
static void fuzz_key(struct fuzz_input *input)
{
	enum kw_secret_kind kind = fuzz_u8(input) % 2;
	struct kw_secret secret = {.hash = fuzz_u8(input)};
	struct kw_error err;
	char text[TEXT_MAX];

	secret.length = fuzz_u8(input) % (KW_SECRET_MAX + 1);
	memset(secret.bytes, fuzz_u8(input), secret.length);
	size_t length = encode(text, kind, &secret);

	tamper(input, text, &length, sizeof(text));
	char *given = duplicate(text, length);

	if (kw_secret_decode(&secret, kind, given, length, &err) == 0) {
		size_t used = encode(text, kind, &secret);

		fuzz_require(secret.length >= 32 && secret.length % 16 == 0 && secret.hash <= 3);
		fuzz_require(used <= length && memcmp(text, given, used) == 0);
		while (used < length)
			fuzz_require(isspace((unsigned char)given[used++]));
	} else {
		fuzz_require(kw_is_all_zeros((const uint8_t *)&secret, sizeof(secret)));
	}
	free(given);
}

/* TLS */

static char *take_text(struct fuzz_input *input, const char *start, size_t most)
{
	char text[TEXT_MAX];
	size_t length = snprintf(text, sizeof(text), "%s", start);

	tamper(input, text, &length, most);
	text[length] = '\0';
	return duplicate(text, strlen(text) + 1);
}

static bool is_genuine(const char *identity, const struct kw_tls_key *key)
{
	for (size_t i = 0; i < IDENTITY_VERSIONS; i++) {
		if (strcmp(genuine[i].identity, identity) == 0)
			return memcmp(genuine[i].key.bytes, key->bytes, genuine[i].key.length) == 0;
	}
	return false;
}

static void fuzz_tls_identity(struct fuzz_input *input)
{
	const char *start = genuine[fuzz_u8(input) % IDENTITY_VERSIONS].identity;
	char *identity = take_text(input, start, KW_TLS_IDENTITY_MAX);
	struct kw_tls_candidates found = {0};
	struct kw_error err;

	kw_nvmf_find_tls_keys(identity, &found, &err);
	if (found.count > 0 || strcmp(identity, start) == 0)
		fuzz_require(found.count > 0 && is_genuine(identity, &found.keys[0]));
	free(identity);
}

/* The identity that we make for two NQNs names those two. */
static void fuzz_tls_derivation(struct fuzz_input *input)
{
	uint8_t choice = fuzz_u8(input);
	const struct kw_secret secret = {.hash = choice & 1, .length = choice & 2 ? 48 : 32};
	unsigned int version = choice >> 2 & 1;
	char *hostnqn = take_text(input, HOST_NQN, KW_NQN_MAX);
	char *subnqn = take_text(input, SUBSYSTEM_NQN, KW_NQN_MAX);
	struct kw_psk_claim claim;
	struct kw_psk psk;
	char nqns[TEXT_MAX];
	int length = snprintf(nqns, sizeof(nqns), "%s %s", hostnqn, subnqn);

	if (kw_psk_derive(&psk, &secret, hostnqn, subnqn, version, choice >> 3 & 1)) {
		fuzz_require(kw_psk_read_identity(&claim, psk.identity) &&
			     claim.version == version);
		fuzz_require(claim.nqns_length == length && memcmp(claim.nqns, nqns, length) == 0);
	} else {
		fuzz_require(version == 0);
	}
	free(hostnqn);
	free(subnqn);
}

static void fuzz_transport_id(struct fuzz_input *input)
{
	char *text = calloc(1, input->size + 1);
	struct kw_transport_id id;
	struct kw_error err;
	int family;

	fuzz_require(text);
	fuzz_take(input, text, input->size);
	if (kw_transport_id_parse(&id, text, &err) == 0) {
		fuzz_require(strnlen(id.subnqn, sizeof(id.subnqn)) <= KW_NQN_MAX);
		kw_adrfam_parse(id.adrfam, &family, &err);
		if (kw_nqn_check(id.subnqn, false, &err) == 0)
			fuzz_require(kw_nqn_check(id.subnqn, true, &err) == 0);
	}
	free(text);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	struct kw_secret secret;
	struct kw_error err;

	one_thread_start();
	one_thread_add_key("one", HOST_KEY);
	one_thread_add_key("other", CTRLR_KEY);
	one_thread_add_key("tls", TLS_KEY);
	keys[0] = kw_key_get("one", KW_SECRET_DHCHAP, &err);
	keys[1] = kw_key_get("other", KW_SECRET_DHCHAP, &err);
	one_thread_rpc("nvmf_create_subsystem", "{'nqn': '%s'}", SUBSYSTEM_NQN);
	one_thread_rpc("nvmf_subsystem_add_host", "{'nqn': '%s', 'host': '%s', 'psk': 'tls'}",
		       SUBSYSTEM_NQN, HOST_NQN);
	fuzz_require(kw_tls_start(&err) == 0);
	fuzz_require(kw_secret_decode(&secret, KW_SECRET_TLS, TLS_KEY, strlen(TLS_KEY), &err) == 0);
	for (unsigned int version = 0; version < IDENTITY_VERSIONS; version++)
		fuzz_require(kw_psk_derive(&genuine[version], &secret, HOST_NQN, SUBSYSTEM_NQN,
					   version, KW_PSK_SPECIFIED));
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static void (*const subjects[SUBJECTS])(struct fuzz_input *input) = {
		[SUBJECT_TRANSACTION] = fuzz_transaction,
		[SUBJECT_KEY] = fuzz_key,
		[SUBJECT_TLS_IDENTITY] = fuzz_tls_identity,
		[SUBJECT_TLS_DERIVATION] = fuzz_tls_derivation,
		[SUBJECT_TRANSPORT_ID] = fuzz_transport_id,
	};
	struct fuzz_input input = {data, size};

	subjects[fuzz_u8(&input) % SUBJECTS](&input);
	return 0;
}

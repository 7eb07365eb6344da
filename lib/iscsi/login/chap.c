/* The security stage: sections 9.2 and 12.1.3 of RFC 7143, and RFC 1994. */
#include "iscsi/login/login.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <string.h>

#define MD5_ALGORITHM "5"
#define SHA256_ALGORITHM "7"
#define refuse(err, ...) kw_fail(err, KW_ISCSI_LOGIN_NOT_AUTHENTICATED, __VA_ARGS__)

static size_t hash_size(const struct kw_iscsi_auth *auth)
{
	return auth->uses_sha256 ? 32 : 16;
}

static int compute_response(const struct kw_iscsi_auth *auth, uint8_t identifier,
			    const char *secret, const uint8_t *challenge, size_t length,
			    uint8_t *response, struct kw_error *err)
{
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	bool done = context &&
		    EVP_DigestInit(context, auth->uses_sha256 ? EVP_sha256() : EVP_md5()) &&
		    EVP_DigestUpdate(context, &identifier, 1) &&
		    EVP_DigestUpdate(context, secret, strlen(secret)) &&
		    EVP_DigestUpdate(context, challenge, length) &&
		    EVP_DigestFinal(context, response, NULL);

	EVP_MD_CTX_free(context);
	/* The thread would keep the texts of its errors. */
	ERR_clear_error();
	return done ? 0
		    : kw_fail(err, KW_ISCSI_LOGIN_TARGET_ERROR, "OpenSSL cannot compute the hash");
}

static void put_binary(FILE *reply, const char *key, const uint8_t *bytes, size_t length)
{
	fprintf(reply, "%s=0x", key);
	for (size_t i = 0; i < length; i++)
		fprintf(reply, "%02x", bytes[i]);
	fputc('\0', reply);
}

static int choose_method(struct kw_iscsi_auth *auth, json_t *policy, const char *offer, FILE *reply,
			 struct kw_error *err)
{
	bool is_required = kw_iscsi_flag(policy, "require_chap");
	bool is_possible = is_required || (!kw_iscsi_flag(policy, "disable_chap") &&
					   kw_iscsi_group(KW_ISCSI_AUTH_GROUP,
							  kw_iscsi_number(policy, "chap_group")));
	const char *method = kw_iscsi_text_choose(offer, is_possible ? "CHAP" : NULL,
						  is_required ? NULL : "None");

	if (!method)
		return refuse(err, "it does not offer AuthMethod=%s",
			      is_required ? "CHAP" : "None");
	kw_iscsi_text_put(reply, "AuthMethod=%s", method);
	auth->step =
		strcmp(method, "CHAP") == 0 ? KW_ISCSI_AUTH_AWAITS_ALGORITHM : KW_ISCSI_AUTH_OVER;
	return 0;
}

static int send_challenge(struct kw_iscsi_auth *auth, const char *offer, FILE *reply,
			  struct kw_error *err)
{
	const char *algorithm = kw_iscsi_text_choose(offer, MD5_ALGORITHM, SHA256_ALGORITHM);

	if (!algorithm)
		return refuse(err, "it offers neither MD5 nor SHA-256 for CHAP");
	auth->uses_sha256 = strcmp(algorithm, SHA256_ALGORITHM) == 0;
	if (RAND_bytes(&auth->identifier, 1) != 1 ||
	    RAND_bytes(auth->challenge, sizeof(auth->challenge)) != 1)
		return kw_fail(err, KW_ISCSI_LOGIN_TARGET_ERROR, "OpenSSL has no random numbers");
	kw_iscsi_text_put(reply, "CHAP_A=%s", algorithm);
	kw_iscsi_text_put(reply, "CHAP_I=%u", auth->identifier);
	put_binary(reply, "CHAP_C", auth->challenge, hash_size(auth));
	auth->step = KW_ISCSI_AUTH_AWAITS_RESPONSE;
	return 0;
}

/* Only for an initiator that has proved itself, so that nobody else can collect responses. */
static int answer_challenge(struct kw_iscsi_auth *auth, json_t *entry, struct kw_iscsi_pairs *pairs,
			    FILE *reply, struct kw_error *err)
{
	const char *identifier_text = kw_iscsi_text_take(pairs, "CHAP_I");
	const char *challenge_text = kw_iscsi_text_take(pairs, "CHAP_C");
	const char *secret = kw_iscsi_string(entry, "msecret");
	uint8_t challenge[KW_ISCSI_MAX_BINARY];
	uint8_t response[KW_ISCSI_MAX_HASH];
	uint32_t identifier;

	if (!identifier_text && !challenge_text)
		return 0;

	size_t length = challenge_text ? kw_iscsi_text_binary(challenge_text, challenge) : 0;

	if (length == 0 || !identifier_text ||
	    !kw_iscsi_text_number(identifier_text, &identifier) || identifier > UINT8_MAX)
		return refuse(err, "its CHAP_I or CHAP_C is missing or malformed");
	if (length == hash_size(auth) && memcmp(challenge, auth->challenge, length) == 0)
		return refuse(err, "it sent our own challenge back");
	if (!secret)
		return refuse(err, "it asks for mutual CHAP, but its user has no msecret");
	if (json_equal(json_object_get(entry, "secret"), json_object_get(entry, "msecret")))
		return refuse(err, "its user's secret and msecret are the same, and must differ");
	if (compute_response(auth, (uint8_t)identifier, secret, challenge, length, response, err) <
	    0)
		return -1;
	kw_iscsi_text_put(reply, "CHAP_N=%s", kw_iscsi_string(entry, "muser"));
	put_binary(reply, "CHAP_R", response, hash_size(auth));
	auth->is_mutual = true;
	return 0;
}

static int check_response(struct kw_iscsi_auth *auth, json_t *policy, const char *user,
			  struct kw_iscsi_pairs *pairs, FILE *reply, struct kw_error *err)
{
	uint32_t group = kw_iscsi_number(policy, "chap_group");
	json_t *entry = kw_iscsi_secret(group, user);
	const char *response_text = kw_iscsi_text_take(pairs, "CHAP_R");
	uint8_t response[KW_ISCSI_MAX_BINARY];
	uint8_t expected[KW_ISCSI_MAX_HASH];
	size_t size = hash_size(auth);

	if (!response_text || kw_iscsi_text_binary(response_text, response) != size)
		return refuse(err, "its CHAP_R is missing or malformed");
	/* An unknown user costs the same work. Its name may be a misplaced secret, so is not
	 * logged. */
	if (compute_response(auth, auth->identifier, entry ? kw_iscsi_string(entry, "secret") : "",
			     auth->challenge, size, expected, err) < 0)
		return -1;
	if (CRYPTO_memcmp(response, expected, size) != 0 || !entry)
		return refuse(err, "its CHAP %s in auth group %u",
			      entry ? "secret is not the one" : "user is not", group);
	if (answer_challenge(auth, entry, pairs, reply, err) < 0)
		return -1;
	snprintf(auth->user, sizeof(auth->user), "%s", user);
	auth->group = group;
	auth->step = KW_ISCSI_AUTH_OVER;
	return 0;
}

int kw_iscsi_authenticate(struct kw_iscsi_auth *auth, json_t *policy, struct kw_iscsi_pairs *pairs,
			  FILE *reply, struct kw_error *err)
{
	const char *value;
	int status = 0;

	if (auth->step == KW_ISCSI_AUTH_UNDECIDED &&
	    (value = kw_iscsi_text_take(pairs, "AuthMethod")))
		status = choose_method(auth, policy, value, reply, err);
	if (auth->step == KW_ISCSI_AUTH_AWAITS_ALGORITHM &&
	    (value = kw_iscsi_text_take(pairs, "CHAP_A")))
		status = send_challenge(auth, value, reply, err);
	else if (auth->step == KW_ISCSI_AUTH_AWAITS_RESPONSE &&
		 (value = kw_iscsi_text_take(pairs, "CHAP_N")))
		status = check_response(auth, policy, value, pairs, reply, err);
	for (size_t i = 0; status == 0 && i < pairs->count; i++) {
		const char *key = pairs->at[i].key;

		if (pairs->at[i].value &&
		    (strncmp(key, "CHAP_", 5) == 0 || strcmp(key, "AuthMethod") == 0))
			status = refuse(err, "it sent %s out of turn", key);
	}
	return status;
}

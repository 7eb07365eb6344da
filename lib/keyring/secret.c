/* NVMe's text forms of a secret: a prefix, a hash, and the base64 of the bytes and their CRC-32. */
#include "keyring/keyring.h"

#include <ctype.h>
#include <endian.h>
#include <errno.h>
#include <isa-l/crc.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <string.h>

#define CRC_SIZE 4
#define BASE64_LENGTH(bytes) (((bytes) + 2) / 3 * 4)
#define MAX_BASE64 BASE64_LENGTH(KW_SECRET_MAX + CRC_SIZE)

static const struct form {
	const char *prefix;
	const char *maker;
	uint8_t max_hash;
	uint8_t max_length;
	bool hash_sets_length;
} forms[] = {
	[KW_SECRET_DHCHAP] = {"DHHC-1:", "gen-dhchap-key", 3, 64, false},
	[KW_SECRET_TLS] = {"NVMeTLSkey-1:", "gen-tls-key", 2, 48, true},
};

void kw_wipe(void *memory, size_t length)
{
	OPENSSL_cleanse(memory, length);
}

/* Returns what is wrong, or NULL. */
static const char *decode_bytes(struct kw_secret *secret, const struct form *form,
				const uint8_t *base64, size_t length)
{
	struct {
		uint8_t bytes[MAX_BASE64];
		uint8_t text[MAX_BASE64 + 1];
	} scratch;
	const char *fault = NULL;
	uint32_t crc;

	for (uint8_t size = 32; size <= form->max_length; size += 16) {
		if (length == BASE64_LENGTH(size + (size_t)CRC_SIZE))
			secret->length = size;
	}
	if (secret->length == 0)
		return "its secret has a length that the form does not allow";
	if (form->hash_sets_length && secret->hash && secret->length != 16 + 16 * secret->hash)
		return "its secret is not as long as its hash";
	/* OpenSSL's decoder is lax, so only text that comes out the same again will do. */
	if (EVP_DecodeBlock(scratch.bytes, base64, (int)length) < secret->length + CRC_SIZE ||
	    EVP_EncodeBlock(scratch.text, scratch.bytes, secret->length + CRC_SIZE) < 0 ||
	    CRYPTO_memcmp(scratch.text, base64, length) != 0) {
		fault = "its base64 is malformed";
	} else {
		memcpy(secret->bytes, scratch.bytes, secret->length);
		memcpy(&crc, scratch.bytes + secret->length, CRC_SIZE);
		if (le32toh(crc) != crc32_gzip_refl(0, secret->bytes, secret->length))
			fault = "its CRC is wrong";
	}
	kw_wipe(&scratch, sizeof(scratch));
	return fault;
}

static const char *decode(struct kw_secret *secret, const struct form *form, const char *text,
			  size_t length)
{
	size_t prefix_length = strlen(form->prefix);
	size_t head_length = prefix_length + strlen("hh:");

	while (length > 0 && isspace((unsigned char)text[length - 1]))
		length--;
	if (length <= head_length || memcmp(text, form->prefix, prefix_length) != 0)
		return "it begins otherwise";
	const char *hash = text + prefix_length;

	if (hash[0] != '0' || hash[1] < '0' || hash[1] > '0' + form->max_hash || hash[2] != ':')
		return "its hash is unknown";
	if (text[length - 1] != ':')
		return "it does not end with a colon";
	secret->hash = hash[1] - '0';
	return decode_bytes(secret, form, (const uint8_t *)text + head_length,
			    length - head_length - 1);
}

int kw_secret_decode(struct kw_secret *secret, enum kw_secret_kind kind, const char *text,
		     size_t length, struct kw_error *err)
{
	const struct form *form = &forms[kind];

	*secret = (struct kw_secret){0};
	const char *fault = decode(secret, form, text, length);

	if (!fault)
		return 0;
	kw_wipe(secret, sizeof(*secret));
	return kw_fail(err, -EINVAL, "not of the form %shh:base64: that `nvme %s` prints: %s",
		       form->prefix, form->maker, fault);
}

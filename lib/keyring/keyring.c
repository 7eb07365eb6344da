/* The keys, their files and the references to them. */
#include "keyring/keyring.h"
#include "config/config.h"
#include "handover/handover.h"
#include "util/crypto.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FILE_SIZE 256
#define MAX_KEYS 16384

/* Only its user knows which kind a key should be, so it is kept as text. */
struct contents {
	size_t length;
	char text[MAX_FILE_SIZE + 1];
};

struct kw_key {
	unsigned int references; /* One is the ring's, until the key is removed. */
	char *path;		 /* NULL while it is removed. */
	struct contents contents;
	struct kw_record *record;
	bool is_outside_ring; /* Its name is then its path. */
	TAILQ_ENTRY(kw_key) link;
	char name[];
};

/* Never held across anything that waits, so a reactor may take it while a peer connects. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(key_list, kw_key) keys = TAILQ_HEAD_INITIALIZER(keys);
static struct key_list opened = TAILQ_HEAD_INITIALIZER(opened); /* By kw_key_open(). */
static void *names;						/* A search tree over `keys`. */
static atomic_uint key_count; /* Of `keys`, so a removed one counts while it is in use. */

/* In SPDK ":name" is the same key as "name". */
static const char *plain_name(const char *name)
{
	return name[0] == ':' ? name + 1 : name;
}

static int compare_names(const void *a, const void *b)
{
	return strcmp(plain_name(a), plain_name(b));
}

/* A new reference, to a removed key too. */
static struct kw_key *find(const char *name)
{
	struct kw_key *key = NULL;

	pthread_mutex_lock(&lock);
	char *const *found = tfind(name, &names, compare_names);

	if (found) {
		key = (struct kw_key *)(*found - offsetof(struct kw_key, name));
		key->references++;
	}
	pthread_mutex_unlock(&lock);
	return key;
}

struct kw_key *kw_key_hold(struct kw_key *key)
{
	if (!key)
		return NULL;
	pthread_mutex_lock(&lock);
	key->references++;
	pthread_mutex_unlock(&lock);
	return key;
}

static void drop_references(struct kw_key *key, unsigned int count)
{
	pthread_mutex_lock(&lock);
	key->references -= count;
	if (key->references == 0) {
		TAILQ_REMOVE(key->is_outside_ring ? &opened : &keys, key, link);
		if (!key->is_outside_ring) {
			tdelete(key->name, &names, compare_names);
			key_count--;
		}
		kw_wipe(&key->contents, sizeof(key->contents));
		free(key);
	}
	pthread_mutex_unlock(&lock);
}

void kw_key_release(struct kw_key *key)
{
	if (key)
		drop_references(key, 1);
}

const char *kw_key_name(const struct kw_key *key)
{
	return key ? key->name : NULL;
}

int kw_key_read(const struct kw_key *key, enum kw_secret_kind kind, struct kw_secret *secret,
		struct kw_error *err)
{
	pthread_mutex_lock(&lock);
	int result = key->path ? kw_secret_decode(secret, kind, key->contents.text,
						  key->contents.length, err)
			       : kw_fail(err, -ENOKEY, "it was removed from the keyring");

	pthread_mutex_unlock(&lock);
	if (result < 0)
		kw_error_prefix(err, "key '%s'", key->name);
	return result;
}

/* No name has a colon there, and every secret has: one that was pasted in must not be echoed. */
static int check_name(const char *name, struct kw_error *err)
{
	if (strchr(plain_name(name), ':'))
		return kw_fail(err, -EINVAL,
			       "a key's name has no colon; a secret goes in a file, which "
			       "keyring_file_add_key gives a name");
	return 0;
}

static int fail_for_absence(const char *name, struct kw_error *err)
{
	if (check_name(name, err) < 0)
		return -1;
	return kw_fail(err, -ENOKEY, "there is no key '%.300s'; see keyring_file_add_key", name);
}

struct kw_key *kw_key_get(const char *name, enum kw_secret_kind kind, struct kw_error *err)
{
	struct kw_key *key = find(name);
	struct kw_secret secret;

	if (!key) {
		fail_for_absence(name, err);
		return NULL;
	}
	if (kw_key_read(key, kind, &secret, err) < 0) {
		kw_key_release(key);
		return NULL;
	}
	kw_wipe(&secret, sizeof(secret));
	return key;
}

int kw_key_arg(const struct kw_args *args, const char *param, enum kw_secret_kind kind,
	       struct kw_key **key, struct kw_error *err)
{
	const char *name = kw_arg_string(args, param);

	if (name && name[0] == '/' && kind == KW_SECRET_TLS)
		*key = kw_key_open(name, kind, err);
	else
		*key = name ? kw_key_get(name, kind, err) : NULL;
	if (!name || *key)
		return 0;
	kw_error_prefix(err, "%s", param);
	return -1;
}

/* The ring */

static int read_open_file(int fd, struct contents *contents, struct kw_error *err)
{
	struct stat status;

	if (fstat(fd, &status) < 0)
		return kw_fail(err, -errno, "cannot examine it");
	if (status.st_mode & (S_IRWXG | S_IRWXO))
		return kw_fail(err, -EPERM, "others have access to it (mode %03o); chmod it to 600",
			       status.st_mode & ACCESSPERMS);
	if (status.st_uid != getuid())
		return kw_fail(err, -EPERM, "it belongs to user %u, and must belong to user %u",
			       status.st_uid, getuid());
	if (!S_ISREG(status.st_mode))
		return kw_fail(err, -EINVAL, "it is not a regular file");
	ssize_t length = read(fd, contents->text, sizeof(contents->text));

	if (length < 0)
		return kw_fail(err, -errno, "cannot read it");
	if (length > MAX_FILE_SIZE)
		return kw_fail(err, -EFBIG, "it has more than %u bytes, which no key has",
			       MAX_FILE_SIZE);
	contents->length = length;
	return 0;
}

static int read_file(const char *path, struct contents *contents, struct kw_error *err)
{
	/* Not quoted, in case it is the secret itself. */
	if (path[0] != '/')
		return kw_fail(err, -EPERM, "path: it must be absolute");
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	int result =
		fd < 0 ? kw_fail(err, -errno, "cannot open it") : read_open_file(fd, contents, err);

	if (fd >= 0)
		close(fd);
	if (result < 0)
		kw_error_prefix(err, "path '%.300s'", path);
	else
		kw_crypto_prepare();
	return result;
}

/* With the lock. Users share a key while its file stays the same, so that they compare equal. */
static struct kw_key *share_opened(const char *path, const struct contents *contents)
{
	size_t size = strlen(path) + 1;
	struct kw_key *key;

	TAILQ_FOREACH(key, &opened, link) {
		if (strcmp(key->name, path) == 0 &&
		    CRYPTO_memcmp(&key->contents, contents, sizeof(*contents)) == 0) {
			key->references++;
			return key;
		}
	}
	key = calloc(1, sizeof(*key) + size);
	if (!key)
		return NULL;
	key->references = 1;
	key->path = memcpy(key->name, path, size);
	key->is_outside_ring = true;
	memcpy(&key->contents, contents, sizeof(*contents));
	TAILQ_INSERT_TAIL(&opened, key, link);
	return key;
}

struct kw_key *kw_key_open(const char *path, enum kw_secret_kind kind, struct kw_error *err)
{
	struct contents contents;
	struct kw_secret secret;
	struct kw_key *key = NULL;

	memset(&contents, 0, sizeof(contents));
	if (read_file(path, &contents, err) == 0 &&
	    kw_secret_decode(&secret, kind, contents.text, contents.length, err) == 0) {
		pthread_mutex_lock(&lock);
		key = share_opened(path, &contents);
		pthread_mutex_unlock(&lock);
		if (!key)
			kw_error_set(err, -ENOMEM, "no memory for a key");
	}
	kw_wipe(&secret, sizeof(secret));
	kw_wipe(&contents, sizeof(contents));
	return key;
}

/* A key that is as if removed, with one reference. */
static struct kw_key *create(const char *name)
{
	size_t size = strlen(name) + 1;
	struct kw_key *key = calloc(1, sizeof(*key) + size);

	if (!key)
		return NULL;
	memcpy(key->name, name, size);
	key->references = 1;
	pthread_mutex_lock(&lock);
	if (tsearch(key->name, &names, compare_names)) {
		TAILQ_INSERT_TAIL(&keys, key, link);
		key_count++;
	} else {
		free(key);
		key = NULL;
	}
	pthread_mutex_unlock(&lock);
	return key;
}

static int fill(struct kw_key *key, const char *path, const struct contents *contents,
		struct kw_error *err)
{
	char *own_path = strdup(path);
	json_t *params = own_path ? json_pack("{ss ss}", "name", key->name, "path", path) : NULL;

	key->record = kw_record_add(KW_RECORD_KEYRING, "keyring_file_add_key", params, err);
	if (!key->record) {
		free(own_path);
		return -1;
	}
	pthread_mutex_lock(&lock);
	key->path = own_path;
	key->contents = *contents;
	pthread_mutex_unlock(&lock);
	return 0;
}

int kw_keyring_add(const char *name, const char *path, struct kw_error *err)
{
	struct contents contents = {0};
	int result = -1;

	if (check_name(name, err) < 0)
		return -1;
	struct kw_key *key = find(name);

	if (!key && key_count >= MAX_KEYS)
		return kw_fail(err, -ENOSPC, "there are %d keys already, which is the most",
			       MAX_KEYS);
	if (!key)
		key = create(name);
	if (!key)
		return kw_fail(err, -ENOMEM, "no memory for key '%s'", name);
	if (key->path)
		kw_error_set(err, -EEXIST, "there is a key '%s' already", name);
	else if (read_file(path, &contents, err) == 0)
		result = fill(key, path, &contents, err);
	kw_wipe(&contents, sizeof(contents));
	if (result < 0)
		kw_key_release(key);
	return result;
}

int kw_keyring_remove(const char *name, struct kw_error *err)
{
	struct kw_key *key = find(name);

	if (!key || !key->path) {
		kw_key_release(key);
		return fail_for_absence(name, err);
	}
	kw_record_drop(key->record);
	pthread_mutex_lock(&lock);
	bool is_in_use = key->references > 2;

	free(key->path);
	key->path = NULL;
	kw_wipe(&key->contents, sizeof(key->contents));
	pthread_mutex_unlock(&lock);
	if (is_in_use)
		kw_log(KW_LOG_WARNING,
		       "Key '%s' was removed while in use. Until it is added again, new "
		       "connections that need it fail, and so does loading a saved configuration",
		       key->name);
	drop_references(key, 2);
	return 0;
}

json_t *kw_keyring_describe(void)
{
	json_t *list = json_array();
	const struct kw_key *key;

	pthread_mutex_lock(&lock);
	TAILQ_FOREACH(key, &keys, link)
		json_array_append_new(list, json_pack("{ss ss sb sb si ss*}", "name", key->name,
						      "module", "keyring_file", "removed",
						      !key->path, "probed", false, "refcnt",
						      key->references, "path", key->path));
	pthread_mutex_unlock(&lock);
	return list;
}

/* Live upgrade. A successor reads the files again, and must not come to other secrets. */

/* Gives up the reference to `key`, and takes one to the next. NULL gives the first. */
static struct kw_key *step(struct key_list *list, struct kw_key *key)
{
	pthread_mutex_lock(&lock);
	struct kw_key *next = key ? TAILQ_NEXT(key, link) : TAILQ_FIRST(list);

	if (next)
		next->references++;
	pthread_mutex_unlock(&lock);
	kw_key_release(key);
	return next;
}

static int check_file(const struct kw_key *key, struct kw_error *err)
{
	struct contents now;

	memset(&now, 0, sizeof(now));
	int result = read_file(key->path, &now, err);

	if (result == 0 && (now.length != key->contents.length ||
			    CRYPTO_memcmp(now.text, key->contents.text, now.length) != 0))
		result = kw_fail(err, -ESTALE,
				 "the key file '%.300s' has changed since it was read; restore it, "
				 "or remove and add again %s",
				 key->path, key->is_outside_ring ? "what names it" : "its key");
	kw_wipe(&now, sizeof(now));
	return result;
}

static int check_files_of(struct key_list *list, struct kw_error *err)
{
	for (struct kw_key *key = NULL; (key = step(list, key));) {
		if (key->path && check_file(key, err) < 0) {
			kw_key_release(key);
			return -1;
		}
	}
	return 0;
}

static int check_files(struct kw_error *err)
{
	return check_files_of(&keys, err) < 0 ? -1 : check_files_of(&opened, err);
}

/* By then the successor has read them, and no front end has closed anything yet. */
static struct kw_handover_part keys_part = {
	.name = "keys",
	.rank = KW_RANK_LISTENERS,
	.wind_down = check_files,
};

KW_HANDOVER_REGISTER(keys_part)

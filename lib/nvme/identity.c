/* Who this host is: the same on every start, so that a target's list of allowed hosts holds. */
#include "nvme/host.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <uuid/uuid.h>

#define NQN_FILE "/etc/nvme/hostnqn"
#define ID_FILE "/etc/nvme/hostid"
#define UUID_NQN_PREFIX "nqn.2014-08.org.nvmexpress:uuid:"

static bool read_first_word(const char *path, char *text, int size)
{
	if (!kw_read_first_line(path, text, size))
		return false;
	text[strcspn(text, " \t\r")] = '\0';
	return text[0] != '\0';
}

/* Hashed, because the machine ID is not to be shown on the network. */
static void derive(uuid_t id, const char *name)
{
	static const uuid_t keelway_hosts = {0x5d, 0x0b, 0x7e, 0x52, 0x91, 0xc4, 0x4a, 0x37,
					     0x8f, 0x16, 0xe3, 0x6a, 0x20, 0xd9, 0x4c, 0xb1};

	uuid_generate_sha1(id, keelway_hosts, name, strlen(name));
}

static void name_the_machine(char nqn[KW_NQN_MAX + 1])
{
	char seed[256] = "";
	char text[UUID_STR_LEN];
	uuid_t id;

	if (!read_first_word("/etc/machine-id", seed, sizeof(seed)))
		gethostname(seed, sizeof(seed) - 1);
	derive(id, seed);
	uuid_unparse_lower(id, text);
	snprintf(nqn, KW_NQN_MAX + 1, UUID_NQN_PREFIX "%s", text);
}

int kw_nvme_host_identity(char nqn[KW_NQN_MAX + 1], uint8_t id[16], struct kw_error *err)
{
	char machine_nqn[KW_NQN_MAX + 1];
	char text[64];
	bool given = nqn[0] != '\0';

	if (!read_first_word(NQN_FILE, machine_nqn, sizeof(machine_nqn)))
		name_the_machine(machine_nqn);
	if (!given)
		memcpy(nqn, machine_nqn, sizeof(machine_nqn));
	if (kw_nqn_check(nqn, true, err) < 0) {
		kw_error_prefix(err, "%s", given ? "hostnqn" : NQN_FILE);
		return -1;
	}
	if (strcmp(nqn, machine_nqn) == 0 && read_first_word(ID_FILE, text, sizeof(text)) &&
	    uuid_parse(text, id) == 0 && !uuid_is_null(id))
		return 0;
	if (strncmp(nqn, UUID_NQN_PREFIX, strlen(UUID_NQN_PREFIX)) != 0 ||
	    uuid_parse(nqn + strlen(UUID_NQN_PREFIX), id) != 0 || uuid_is_null(id))
		derive(id, nqn);
	return 0;
}

void kw_nvme_copy_text(char *to, size_t size, const char *field, size_t field_size)
{
	size_t length = strnlen(field, KW_MIN(size - 1, field_size));

	while (length > 0 && field[length - 1] == ' ')
		length--;
	for (size_t i = 0; i < length; i++)
		to[i] = field[i] >= ' ' && field[i] <= '~' ? field[i] : '?';
	to[length] = '\0';
}

/* How much memory a RAM disk may take without waking the out-of-memory killer. */
#include "bdev/malloc/store.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNKNOWN UINT64_MAX

struct cgroup_version {
	const char *marker; /* What comes before the path in /proc/self/cgroup. */
	const char *mount;
	const char *limit;
	const char *usage;
	const char *cache_keys[2];
};

static const struct cgroup_version versions[] = {
	{
		.marker = "0::",
		.mount = "/sys/fs/cgroup",
		.limit = "memory.max",
		.usage = "memory.current",
		.cache_keys = {"active_file ", "inactive_file "},
	},
	{
		.marker = ":memory:",
		.mount = "/sys/fs/cgroup/memory",
		.limit = "memory.limit_in_bytes",
		.usage = "memory.usage_in_bytes",
		.cache_keys = {"total_active_file ", "total_inactive_file "},
	},
};

/* The number after `key` on the first line that starts with it, or UNKNOWN. */
static uint64_t read_number(const char *folder, const char *name, const char *key)
{
	char text[PATH_MAX];
	uint64_t number = UNKNOWN;

	if (snprintf(text, sizeof(text), "%s/%s", folder, name) >= (int)sizeof(text))
		return UNKNOWN;

	FILE *file = fopen(text, "re");

	if (!file)
		return UNKNOWN;
	while (fgets(text, sizeof(text), file)) {
		if (strncmp(text, key, strlen(key)) != 0)
			continue;

		char *digits = text + strlen(key);
		char *end;
		uint64_t value = strtoull(digits, &end, 10);

		number = end == digits ? UNKNOWN : value;
		break;
	}
	fclose(file);
	return number;
}

static uint64_t room_in_cgroup(const struct cgroup_version *version, const char *folder)
{
	uint64_t limit = read_number(folder, version->limit, "");
	uint64_t usage = read_number(folder, version->usage, "");

	if (limit == UNKNOWN || usage == UNKNOWN)
		return UNKNOWN;
	/* The kernel gives up cached files before it kills. */
	for (size_t i = 0; i < KW_COUNT_OF(version->cache_keys); i++) {
		uint64_t cache = read_number(folder, "memory.stat", version->cache_keys[i]);

		if (cache != UNKNOWN)
			usage -= KW_MIN(cache, usage);
	}
	return limit - KW_MIN(usage, limit);
}

/* Any ancestor may set the limit, and in a container only the top folder may be visible. */
static uint64_t room_in_hierarchy(const struct cgroup_version *version, const char *path)
{
	char folder[PATH_MAX];
	uint64_t least = UNKNOWN;

	snprintf(folder, sizeof(folder), "%s%.*s", version->mount, (int)strcspn(path, "\n"), path);
	for (;;) {
		uint64_t room = room_in_cgroup(version, folder);
		char *slash = strrchr(folder + strlen(version->mount), '/');

		least = KW_MIN(least, room);
		if (!slash)
			return least;
		*slash = '\0';
	}
}

uint64_t kw_memory_available(void)
{
	uint64_t system_kib = read_number("/proc", "meminfo", "MemAvailable:");
	uint64_t least = system_kib == UNKNOWN ? UNKNOWN : system_kib * KW_KIB;
	FILE *memberships = fopen("/proc/self/cgroup", "re");
	char line[PATH_MAX];

	if (!memberships)
		return least;
	while (fgets(line, sizeof(line), memberships)) {
		for (size_t i = 0; i < KW_COUNT_OF(versions); i++) {
			const char *marker = strstr(line, versions[i].marker);

			if (!marker)
				continue;

			uint64_t room = room_in_hierarchy(&versions[i],
							  marker + strlen(versions[i].marker));

			least = KW_MIN(least, room);
		}
	}
	fclose(memberships);
	return least;
}

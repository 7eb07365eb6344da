#include "process.h"

#include <dirent.h>
#include <limits.h>
#include <poll.h>
#include <unistd.h>

#define WATCHED_FDS 96

static char folder[32];
static struct holdings {
	unsigned int descriptors;
	unsigned int timers;
	unsigned int pollers;
} baseline;

static void remove_folder(void)
{
	DIR *listing = opendir(folder);
	char path[sizeof(folder) + NAME_MAX + 1];

	if (!listing)
		return;
	for (const struct dirent *entry; (entry = readdir(listing));) {
		snprintf(path, sizeof(path), "%s/%s", folder, entry->d_name);
		unlink(path);
	}
	closedir(listing);
	rmdir(folder);
}

const char *process_folder(void)
{
	if (folder[0])
		return folder;
	/* In memory, fsync() costs nothing. */
	snprintf(folder, sizeof(folder), "%s/keelway-fuzz-XXXXXX",
		 access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
	fuzz_require(mkdtemp(folder) && atexit(remove_folder) == 0);
	return folder;
}

static struct holdings count_holdings(void)
{
	struct kw_reactor_info service = kw_reactor_describe(kw_service_reactor());
	struct kw_reactor_info pinned = kw_reactor_describe(kw_reactor_at(0));
	struct holdings holdings = {
		.timers = service.timers + pinned.timers,
		.pollers = service.pollers + pinned.pollers,
	};
	struct pollfd fds[WATCHED_FDS];

	for (int fd = 0; fd < WATCHED_FDS; fd++)
		fds[fd] = (struct pollfd){.fd = fd};
	while (poll(fds, WATCHED_FDS, 0) < 0)
		continue;
	for (int fd = 0; fd < WATCHED_FDS; fd++)
		holdings.descriptors += !(fds[fd].revents & POLLNVAL);
	return holdings;
}

void process_note_baseline(void)
{
	baseline = count_holdings();
}

void process_require_baseline(void)
{
	struct holdings now = count_holdings();

	/* DPDK keeps descriptors for the hugepages that it takes. */
	fuzz_require(now.descriptors == baseline.descriptors || kw_env_has_hugepages());
	fuzz_require(now.timers == baseline.timers && now.pollers == baseline.pollers);
}

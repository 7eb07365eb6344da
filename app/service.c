/* sd_notify(3)'s protocol is one datagram, for which libsystemd would bring five more libraries. */
#include "service.h"

#include "handover/handover.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOTIFY_TIMEOUT_SECONDS 10
#define OOM_SCORE_FIRST_VICTIM "1000"

static atomic_bool has_been_ready;
static int starter_fd = -1; /* The command that started us waits for a byte from here. */

static bool is_logging_to_journal(void)
{
	const char *stream = secure_getenv("JOURNAL_STREAM");
	struct stat file;
	char identity[48];

	if (!stream || fstat(STDERR_FILENO, &file) < 0)
		return false;
	snprintf(identity, sizeof(identity), "%ju:%ju", (uintmax_t)file.st_dev,
		 (uintmax_t)file.st_ino);
	return strcmp(stream, identity) == 0;
}

void kw_service_open_log(void)
{
	if (is_logging_to_journal())
		kw_log_set_timestamps(false);
	else
		kw_log_open_syslog("nvmf_tgt");
}

static const char *manager_socket(void)
{
	const char *path = secure_getenv("NOTIFY_SOCKET");

	return path && *path ? path : NULL;
}

static int send_datagram(const char *path, const char *text)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	struct timeval timeout = {.tv_sec = NOTIFY_TIMEOUT_SECONDS};
	size_t length = strlen(path);

	if (length >= sizeof(address.sun_path))
		return -ENAMETOOLONG;
	memcpy(address.sun_path, path, length);
	if (path[0] == '@')
		address.sun_path[0] = '\0';

	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	int status = 0;

	if (fd < 0)
		return -errno;
	if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) < 0 ||
	    TEMP_FAILURE_RETRY(sendto(fd, text, strlen(text), 0, (struct sockaddr *)&address,
				      offsetof(struct sockaddr_un, sun_path) + length)) < 0)
		status = -errno;
	close(fd);
	return status;
}

static void notify(const char *text)
{
	const char *path = manager_socket();
	int status = path ? send_datagram(path, text) : 0;

	if (status < 0)
		kw_log(KW_LOG_WARNING, "Cannot reach the service manager at NOTIFY_SOCKET=%s: %s",
		       path, kw_strerror(status));
}

void kw_service_report_ready(void)
{
	has_been_ready = true;
	notify("READY=1\nSTATUS=Keelway " KW_VERSION " is serving");
	if (starter_fd >= 0) {
		(void)!write(starter_fd, "", 1);
		close(starter_fd);
	}
}

void kw_service_report_stopping(void)
{
	/* From a successor that failed, this would stop the service that is still being served. */
	if (has_been_ready)
		notify("STOPPING=1\nSTATUS=");
}

_Noreturn static void fail_to_detach(void)
{
	kw_log(KW_LOG_ERROR, "--background: cannot start a process: %s", kw_strerror(errno));
	_exit(EXIT_FAILURE);
}

_Noreturn static void await_readiness(int fd)
{
	char byte;

	if (TEMP_FAILURE_RETRY(read(fd, &byte, 1)) == 1)
		_exit(EXIT_SUCCESS);
	kw_log(KW_LOG_ERROR, "The new process ended before it was ready");
	_exit(EXIT_FAILURE);
}

/* Two forks, because systemd waits only for a main process that is its own child. */
void kw_service_detach(void)
{
	int ends[2];
	pid_t child = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();

	if (child < 0)
		fail_to_detach();
	if (child > 0) {
		close(ends[1]);
		waitpid(child, NULL, 0);
		await_readiness(ends[0]);
	}
	close(ends[0]);
	starter_fd = ends[1];
	setsid();
	child = fork();
	if (child < 0)
		fail_to_detach();
	if (child > 0)
		_exit(EXIT_SUCCESS);
}

void kw_service_offer_to_oom_killer(bool is_offered)
{
	static char usual[16];
	int fd = open("/proc/self/oom_score_adj", O_RDWR | O_CLOEXEC);

	if (fd < 0)
		return;
	if (!is_offered)
		(void)!write(fd, usual, strlen(usual));
	else if (pread(fd, usual, sizeof(usual) - 1, 0) > 0)
		(void)!write(fd, OOM_SCORE_FIRST_VICTIM, strlen(OOM_SCORE_FIRST_VICTIM));
	close(fd);
}

/* Its path in the unified hierarchy, by which systemd knows its service; or "" if unknown. */
static const char *read_control_group(pid_t pid, char *groups, size_t size)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/cgroup", pid);

	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? 0 : read(fd, groups, size - 1);

	groups[KW_MAX(length, 0)] = '\0';
	if (fd >= 0)
		close(fd);

	const char *unified = strstr(groups, "0::/");

	return unified ? unified : "";
}

/* systemd would not adopt an outsider, and would count the service as stopped. */
int kw_service_check_successor(pid_t successor, struct kw_error *err)
{
	char ours[PATH_MAX];
	char theirs[PATH_MAX];

	if (!manager_socket() || strcmp(read_control_group(getpid(), ours, sizeof(ours)),
					read_control_group(successor, theirs, sizeof(theirs))) == 0)
		return 0;
	return kw_fail(err, -EPERM, "the new process is outside its service; use systemctl reload");
}

/* systemd reads its notifications before it reaps, so it never sees its main process exit. */
static void name_successor(pid_t successor)
{
	char text[32];

	snprintf(text, sizeof(text), "MAINPID=%d", successor);
	notify(text);
}

static struct kw_handover_part service_part = {
	.name = "service",
	.rank = KW_RANK_LISTENERS,
	.let_go = name_successor,
};

KW_HANDOVER_REGISTER(service_part)

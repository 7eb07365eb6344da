/* The daemon: start, wait for a signal, stop in order. */
#include "bdev/bdev.h"
#include "config/state.h"
#include "iscsi/iscsi.h"
#include "metrics/metrics.h"
#include "nvmf/nvmf.h"
#include "nvmf_tgt_options.h"
#include "plugin/plugin.h"
#include "service.h"
#include "upgrade/upgrade.h"
#include "vhost/vhost.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define CONFIGURE_GRACE_MS 2000
#define STOP_DEADLINE_SECONDS 15

static struct kw_tgt_options options;
static atomic_int exit_status = EXIT_SUCCESS;
static atomic_bool stopping;

/* Without the clean-up of exit(), under which other threads would go on running. */
_Noreturn static void exit_at_once(int status)
{
	kw_log_flush();
	_exit(status);
}

static void fail(const struct kw_error *err)
{
	kw_log(KW_LOG_ERROR, "%s", err->message);
	exit_status = EXIT_FAILURE;
	if (kw_takeover_abandon(err))
		exit_at_once(EXIT_FAILURE);
}

static void fail_and_stop(const struct kw_error *err)
{
	/* The shutdown cancels a call that still waits for its peer. */
	if (stopping)
		return;
	fail(err);
	kill(getpid(), SIGTERM);
}

/* Every queue of every host is a socket. */
static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
}

static int write_pid_file(struct kw_error *err)
{
	int fd =
		open(options.pid_path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);

	if (fd < 0 || dprintf(fd, "%d\n", getpid()) < 0 || close(fd) < 0)
		return kw_fail(err, -errno, "-f: cannot write '%s': %s", options.pid_path,
			       kw_strerror(errno));
	return 0;
}

static int prepare_methods(struct kw_error *err)
{
	for (unsigned int i = 0; i < options.plugin_count; i++) {
		if (kw_plugin_load(options.plugins[i], err) != 0)
			return -1;
	}
	kw_rpc_allow_only(options.rpcs_allowed);
	return 0;
}

static int listen_for_scrapes(struct kw_error *err)
{
	return options.metrics_address ? kw_metrics_listen(options.metrics_address, err) : 0;
}

static int reach_commit(struct kw_error *err)
{
	if (kw_takeover_begin(options.rpc_socket, err) != 0 || kw_plugins_inherit(err) != 0 ||
	    listen_for_scrapes(err) != 0 || kw_rpc_listen(options.rpc_socket, err) != 0 ||
	    kw_state_open(options.state_path, err) != 0 || kw_takeover_configure(err) != 0 ||
	    kw_state_inherit(err) != 0)
		return -1;
	kw_service_offer_to_oom_killer(false);
	return kw_takeover_commit(err);
}

static int take_over(struct kw_error *err)
{
	if (reach_commit(err) != 0) {
		kw_error_prefix(err, "Cannot take over");
		return -1;
	}
	/* The hosts are ours now, and worth more than this file. */
	if (options.pid_path && write_pid_file(err) != 0)
		kw_log(KW_LOG_WARNING, "%s", err->message);
	kw_takeover_finish();
	kw_state_take_up();
	return 0;
}

static int load_configuration(struct kw_error *err)
{
	if (options.takeover)
		return take_over(err);
	if (listen_for_scrapes(err) != 0 || kw_state_open(options.state_path, err) != 0)
		return -1;
	return kw_state_load(options.config_path, &options.config, err);
}

static sem_t configured;

/* On a thread of its own, so that a signal is heard while a configured peer does not answer. */
static void *configure(void *arg)
{
	struct kw_error err;

	kw_log_exempt_thread();
	options.config.failed_late = fail_and_stop;
	if (prepare_methods(&err) != 0 || load_configuration(&err) != 0 ||
	    (options.rpc_socket && kw_rpc_serve(&err) != 0)) {
		fail_and_stop(&err);
	} else {
		kw_log(KW_LOG_NOTICE, "Keelway %s is ready; reactors: %u, RPC socket: %s",
		       KW_VERSION, kw_reactor_count(),
		       options.rpc_socket ? options.rpc_socket : "none");
		kw_service_report_ready();
	}
	sem_post(&configured);
	return NULL;
}

/* A device that hangs under the control lock must not keep the process alive. */
static void give_up_stopping(int signal_number)
{
	static const char text[] = "Exiting, because the shutdown is taking too long\n";

	kw_log_linger(); /* NOLINT(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c) */
	/* Nor must a log that nobody reads. */
	if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, 0) > 0)
		(void)!write(STDERR_FILENO, text, sizeof(text) - 1);
	_exit(exit_status);
}

/* Returns at a signal. False if the configuration is still being loaded then. */
static bool run(const sigset_t *stop_signals)
{
	struct kw_error err;
	int signal_number;

	sem_init(&configured, 0, 0);

	int status = kw_thread_spawn("kw_configure", configure, NULL);

	if (status != 0) {
		kw_error_set(&err, status, "Cannot start a thread: %s", kw_strerror(status));
		fail(&err);
		return true;
	}
	sigwait(stop_signals, &signal_number);
	signal(SIGALRM, give_up_stopping);
	alarm(STOP_DEADLINE_SECONDS);
	if (kw_takeover_abandon(NULL))
		exit_at_once(EXIT_FAILURE);
	kw_upgrade_forbid();
	/* An upgrade's waits must not use up the time for flushing and shutting drives down. */
	alarm(STOP_DEADLINE_SECONDS);
	kw_service_report_stopping();
	if (exit_status == EXIT_SUCCESS)
		kw_log(KW_LOG_NOTICE, "Shutting down");
	struct timespec deadline = kw_deadline_after(CLOCK_REALTIME, CONFIGURE_GRACE_MS);

	return TEMP_FAILURE_RETRY(sem_timedwait(&configured, &deadline)) == 0;
}

static void stop(bool finished)
{
	stopping = true;
	finished &= kw_rpc_stop();
	kw_metrics_stop();
	kw_control_lock();
	kw_state_close();
	finished &= kw_vhost_shutdown();
	finished &= kw_iscsi_shutdown();
	finished &= kw_nvmf_shutdown();
	finished &= kw_bdev_shutdown();
	if (!finished) {
		/* The lock stays ours, so that what is left cannot act on what is gone. */
		kw_log(KW_LOG_WARNING, "Exiting while a peer or a device has yet to answer");
		exit_at_once(exit_status);
	}
	kw_control_unlock();
	kw_reactors_stop();
}

/* A successor gets both later. */
static int take_socket_and_pid_file(struct kw_error *err)
{
	if (options.takeover)
		return 0;
	if (options.rpc_socket && kw_rpc_listen(options.rpc_socket, err) != 0)
		return -1;
	return options.pid_path ? write_pid_file(err) : 0;
}

/* After the reactors, so that these threads keep off their cores. */
static void start_reporting(void)
{
	int status = kw_log_start(kw_thread_spawn);

	if (status == 0)
		status = kw_watchdog_start();
	if (status != 0)
		kw_log(KW_LOG_WARNING,
		       "Going on without a thread for the log or for stall reports: %s",
		       kw_strerror(status));
}

int main(int argc, char **argv)
{
	struct kw_error err;
	sigset_t stop_signals;

	kw_tgt_parse_options(argc, argv, &options);
	kw_service_open_log();
	if (options.background)
		kw_service_detach();
	if (options.takeover)
		kw_service_offer_to_oom_killer(true);

	/* They stay blocked to the end, so a repeated one does nothing. */
	sigemptyset(&stop_signals);
	sigaddset(&stop_signals, SIGINT);
	sigaddset(&stop_signals, SIGTERM);
	pthread_sigmask(SIG_BLOCK, &stop_signals, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);

	raise_descriptor_limit();
	kw_vhost_set_directory(options.vhost_directory);
	kw_vhost_expect_scsi_guests_to_reconnect(options.scsi_guests_reconnect);
	kw_upgrade_allow(kw_service_check_successor);
	if (take_socket_and_pid_file(&err) != 0 ||
	    kw_reactors_start(&options.reactors, &err) != 0) {
		fail(&err);
		kw_rpc_stop();
	} else {
		start_reporting();
		if (options.metrics_address)
			kw_metrics_enable();
		stop(run(&stop_signals));
	}
	return exit_status;
}

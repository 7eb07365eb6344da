/* The daemon: start, wait for a signal, stop in order. */
#include "bdev/bdev.h"
#include "nvmf/nvmf.h"
#include "nvmf_tgt_options.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define CONFIGURE_GRACE_SECONDS 2
#define STOP_DEADLINE_SECONDS 15

static struct kw_tgt_options options;
static atomic_int exit_status = EXIT_SUCCESS;
static atomic_bool stopping;

static void fail(const struct kw_error *err)
{
	kw_log(KW_LOG_ERROR, "%s", err->message);
	exit_status = EXIT_FAILURE;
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

/* On a thread of its own, so that a signal is heard while a configured peer does not answer. */
static void *configure(void *arg)
{
	struct kw_error err;

	options.config.failed_late = fail_and_stop;
	if (kw_config_load(options.config_path, &options.config, &err) != 0 ||
	    (options.rpc_socket && kw_rpc_serve(&err) != 0)) {
		fail_and_stop(&err);
	} else {
		kw_log(KW_LOG_NOTICE, "Keelway %s is ready; reactors: %u, RPC socket: %s",
		       KW_VERSION, kw_reactor_count(),
		       options.rpc_socket ? options.rpc_socket : "none");
	}
	return NULL;
}

/* A device that hangs under the control lock must not keep the process alive. */
static void give_up_stopping(int signal_number)
{
	static const char text[] = "Exiting, because the shutdown is taking too long\n";

	(void)!write(STDERR_FILENO, text, sizeof(text) - 1);
	_exit(exit_status);
}

/* Returns at a signal. False if the configuration is still being loaded then. */
static bool run(const sigset_t *stop_signals)
{
	pthread_t thread;
	struct kw_error err;
	struct timespec deadline;
	int signal_number;
	int status = kw_thread_start(&thread, "kw_configure", KW_UNPINNED, configure, NULL);

	if (status != 0) {
		kw_error_set(&err, status, "Cannot start a thread: %s", kw_strerror(status));
		fail(&err);
		return true;
	}
	sigwait(stop_signals, &signal_number);
	signal(SIGALRM, give_up_stopping);
	alarm(STOP_DEADLINE_SECONDS);
	if (exit_status == EXIT_SUCCESS)
		kw_log(KW_LOG_NOTICE, "Shutting down");
	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += CONFIGURE_GRACE_SECONDS;
	return pthread_timedjoin_np(thread, NULL, &deadline) == 0;
}

static void stop(bool finished)
{
	stopping = true;
	finished &= kw_rpc_stop();
	kw_control_lock();
	finished &= kw_nvmf_shutdown();
	finished &= kw_bdev_shutdown();
	if (!finished) {
		/* The lock stays ours, so that what is left cannot act on what is gone. */
		kw_log(KW_LOG_WARNING, "Exiting while a peer or a device has yet to answer");
		_exit(exit_status);
	}
	kw_control_unlock();
	kw_reactors_stop();
}

int main(int argc, char **argv)
{
	struct kw_error err;
	sigset_t stop_signals;

	/* They stay blocked to the end, so a repeated one does nothing. */
	sigemptyset(&stop_signals);
	sigaddset(&stop_signals, SIGINT);
	sigaddset(&stop_signals, SIGTERM);
	pthread_sigmask(SIG_BLOCK, &stop_signals, NULL);
	signal(SIGPIPE, SIG_IGN);

	kw_tgt_parse_options(argc, argv, &options);
	kw_log_open_syslog("nvmf_tgt");
	raise_descriptor_limit();
	if ((options.rpc_socket && kw_rpc_listen(options.rpc_socket, &err) != 0) ||
	    kw_reactors_start(&options.reactors, &err) != 0) {
		fail(&err);
		kw_rpc_stop();
	} else {
		stop(run(&stop_signals));
	}
	return exit_status;
}

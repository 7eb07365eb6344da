/* Methods about the process: its version, its end and its reactors. */
#include "reactor/reactor.h"
#include "rpc/internal.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static json_t *get_version(const struct kw_args *args, struct kw_error *err)
{
	/* Clients choose their spellings by this, so it is the SPDK release that we follow. */
	return json_pack("{s:s, s:{s:i, s:i, s:i, s:s}, s:s}", "version",
			 "SPDK v26.05 interface, Keelway " KW_VERSION, "fields", "major", 26,
			 "minor", 5, "patch", 0, "suffix", "", "keelway_version", KW_VERSION);
}

static json_t *kill_instance(const struct kw_args *args, struct kw_error *err)
{
	static const int signals[] = {SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGKILL, SIGUSR1};
	const char *wanted = kw_arg_string(args, "sig_name");

	for (size_t i = 0; i < KW_COUNT_OF(signals); i++) {
		char name[16];
		char number[16];

		snprintf(name, sizeof(name), "SIG%s", sigabbrev_np(signals[i]));
		snprintf(number, sizeof(number), "%d", signals[i]);
		if (strcasecmp(wanted, name) == 0 || strcmp(wanted, number) == 0) {
			kw_log(KW_LOG_NOTICE, "An RPC client sends %s", name);
			kill(getpid(), signals[i]);
			return json_true();
		}
	}
	return kw_rpc_fail(err, KW_RPC_INVALID_PARAMS,
			   "sig_name is \"%s\", but must be SIGINT, SIGTERM, SIGQUIT, SIGHUP, "
			   "SIGKILL, SIGUSR1 or the number of one of them",
			   wanted);
}

/* SPDK runs named threads on its reactors. Here each pinned reactor is one such thread. */
static json_t *describe_thread(unsigned int index, const struct kw_reactor_info *info)
{
	char name[48];
	char mask[CPU_SETSIZE / 4 + 1];
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(info->cpu, &cpus);
	kw_cpuset_format(&cpus, mask, sizeof(mask));
	snprintf(name, sizeof(name), "nvmf_tgt_poll_group_%03u", index);
	return json_pack("{s:s, s:I, s:s}", "name", name, "id", (json_int_t)info->id, "cpumask",
			 mask);
}

static void set_uint(json_t *object, const char *name, uint64_t value)
{
	json_object_set_new(object, name, kw_json_uint(value));
}

static json_t *get_thread_stats(const struct kw_args *args, struct kw_error *err)
{
	json_t *threads = json_array();

	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		struct kw_reactor_info info = kw_reactor_describe(kw_reactor_at(i));
		json_t *thread = describe_thread(i, &info);

		set_uint(thread, "busy", info.busy_ticks);
		set_uint(thread, "idle", info.idle_ticks);
		set_uint(thread, "active_pollers_count", info.pollers);
		set_uint(thread, "timed_pollers_count", info.timers);
		set_uint(thread, "paused_pollers_count", 0);
		json_array_append_new(threads, thread);
	}
	return json_pack("{s:o, s:o}", "tick_rate", kw_json_uint(kw_ticks_per_second()), "threads",
			 threads);
}

/* The kernel's account of the core, in its own clock ticks. */
static void add_core_times(json_t *reactor, int cpu)
{
	enum {
		USER,
		NICE,
		SYSTEM,
		IDLE,
		IOWAIT,
		IRQ,
		SOFTIRQ,
		COLUMNS
	};
	FILE *file = fopen("/proc/stat", "re");
	char label[24];
	char line[256];
	size_t label_length = (size_t)snprintf(label, sizeof(label), "cpu%d ", cpu);

	if (!file)
		return;
	while (fgets(line, sizeof(line), file)) {
		char *cursor = line + label_length;
		uint64_t times[COLUMNS];

		if (strncmp(line, label, label_length) != 0)
			continue;
		for (size_t i = 0; i < COLUMNS; i++)
			times[i] = strtoull(cursor, &cursor, 10);
		set_uint(reactor, "irq", times[IRQ] + times[SOFTIRQ]);
		set_uint(reactor, "sys", times[SYSTEM]);
		set_uint(reactor, "usr", times[USER]);
		break;
	}
	fclose(file);
}

static json_t *get_reactors(const struct kw_args *args, struct kw_error *err)
{
	json_t *reactors = json_array();

	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		struct kw_reactor_info info = kw_reactor_describe(kw_reactor_at(i));
		json_t *thread = describe_thread(i, &info);

		set_uint(thread, "elapsed", info.busy_ticks + info.idle_ticks);
		json_t *reactor =
			json_pack("{s:i, s:i, s:i, s:b, s:[o]}", "lcore", info.cpu, "numa_id",
				  kw_cpu_node(info.cpu), "tid", info.thread_id, "in_interrupt",
				  !info.always_poll, "lw_threads", thread);

		set_uint(reactor, "busy", info.busy_ticks);
		set_uint(reactor, "idle", info.idle_ticks);
		add_core_times(reactor, info.cpu);
		json_array_append_new(reactors, reactor);
	}
	return json_pack("{s:o, s:i, s:o}", "tick_rate", kw_json_uint(kw_ticks_per_second()), "pid",
			 getpid(), "reactors", reactors);
}

static const struct kw_rpc_param kill_params[] = {
	{"sig_name", KW_PARAM_STRING, "#1", .required = true,
	 .help = "SIGINT or SIGTERM, which stop it in order, or SIGQUIT, SIGHUP, SIGKILL or "
		 "SIGUSR1"},
	{0},
};

static const struct kw_rpc_method process_methods[] = {
	{
		.name = "spdk_get_version",
		.aliases = "get_spdk_version",
		.help = "Show Keelway's version, and the SPDK release whose interface it follows",
		.result = "`{version, fields: {major, minor, patch, suffix}, keelway_version}`",
		.state = KW_RPC_ANY_STATE,
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_version,
	},
	{
		.name = "spdk_kill_instance",
		.aliases = "kill_instance",
		.help = "Send the target a signal",
		.params = kill_params,
		.state = KW_RPC_ANY_STATE,
		.is_read_only = true,
		.handler = kill_instance,
	},
	{
		.name = "framework_get_reactors",
		.help = "Show the pinned reactors and how busy each has been",
		.result = "`{tick_rate, pid, reactors: [{lcore, numa_id, tid, in_interrupt, busy, "
			  "idle, irq, sys, usr, lw_threads: [{name, id, cpumask, elapsed}]}]}`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_reactors,
	},
	{
		.name = "thread_get_stats",
		.help = "Show each pinned reactor's busy and idle ticks, as one SPDK thread",
		.result = "`{tick_rate, threads: [{name, id, cpumask, busy, idle, "
			  "active_pollers_count, timed_pollers_count, paused_pollers_count}]}`",
		.output = KW_PRINT_JSON,
		.is_read_only = true,
		.handler = get_thread_stats,
	},
};

KW_RPC_REGISTER(process_methods)

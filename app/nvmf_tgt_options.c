#include "nvmf_tgt_options.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXIT_USAGE 2

enum long_only_option {
	OPTION_IGNORED = 256,
	OPTION_LCORES,
	OPTION_IGNORE_ERRORS,
	OPTION_METRICS,
	OPTION_PLUGIN,
	OPTION_STATE,
	OPTION_TAKEOVER,
	OPTION_SCSI_GUESTS_RECONNECT,
	OPTION_BACKGROUND,
	OPTION_WAIT_FOR_RPC,
	OPTION_RPCS_ALLOWED,
	OPTION_NO_RPC_SERVER,
	OPTION_SILENCE_NOTICES,
	OPTION_ALWAYS_POLL,
	OPTION_INTERRUPT_MODE,
};

static const char short_options[] = "m:r:c:L:S:f:vh"
				    "p:s:uA:B:W:i:n:e:dgR"; /* Ignored. */

static const struct option long_options[] = {
	{"cpumask", required_argument, NULL, 'm'},
	{"lcores", required_argument, NULL, OPTION_LCORES},
	{"rpc-socket", required_argument, NULL, 'r'},
	{"config", required_argument, NULL, 'c'},
	{"json", required_argument, NULL, 'c'},
	{"json-ignore-init-errors", no_argument, NULL, OPTION_IGNORE_ERRORS},
	{"state", required_argument, NULL, OPTION_STATE},
	{"plugin", required_argument, NULL, OPTION_PLUGIN},
	{"takeover", no_argument, NULL, OPTION_TAKEOVER},
	{"scsi-guests-reconnect", no_argument, NULL, OPTION_SCSI_GUESTS_RECONNECT},
	{"background", no_argument, NULL, OPTION_BACKGROUND},
	{"wait-for-rpc", no_argument, NULL, OPTION_WAIT_FOR_RPC},
	{"rpcs-allowed", required_argument, NULL, OPTION_RPCS_ALLOWED},
	{"no-rpc-server", no_argument, NULL, OPTION_NO_RPC_SERVER},
	{"metrics", required_argument, NULL, OPTION_METRICS},
	{"logflag", required_argument, NULL, 'L'},
	{"silence-noticelog", no_argument, NULL, OPTION_SILENCE_NOTICES},
	{"always-poll", no_argument, NULL, OPTION_ALWAYS_POLL},
	{"interrupt-mode", no_argument, NULL, OPTION_INTERRUPT_MODE},
	{"version", no_argument, NULL, 'v'},
	{"help", no_argument, NULL, 'h'},

	{"base-virtaddr", required_argument, NULL, OPTION_IGNORED},
	{"disable-cpumask-locks", no_argument, NULL, OPTION_IGNORED},
	{"enforce-numa", no_argument, NULL, OPTION_IGNORED},
	{"env-context", required_argument, NULL, OPTION_IGNORED},
	{"huge-dir", required_argument, NULL, OPTION_IGNORED},
	{"huge-unlink", no_argument, NULL, OPTION_IGNORED},
	{"iova-mode", required_argument, NULL, OPTION_IGNORED},
	{"limit-coredump", no_argument, NULL, OPTION_IGNORED},
	{"main-core", required_argument, NULL, OPTION_IGNORED},
	{"master-core", required_argument, NULL, OPTION_IGNORED},
	{"max-delay", required_argument, NULL, OPTION_IGNORED},
	{"mem-channels", required_argument, NULL, OPTION_IGNORED},
	{"mem-size", required_argument, NULL, OPTION_IGNORED},
	{"msg-mempool-size", required_argument, NULL, OPTION_IGNORED},
	{"no-huge", no_argument, NULL, OPTION_IGNORED},
	{"no-pci", no_argument, NULL, OPTION_IGNORED},
	{"num-trace-entries", required_argument, NULL, OPTION_IGNORED},
	{"pci-allowed", required_argument, NULL, OPTION_IGNORED},
	{"pci-blacklist", required_argument, NULL, OPTION_IGNORED},
	{"pci-blocked", required_argument, NULL, OPTION_IGNORED},
	{"pci-whitelist", required_argument, NULL, OPTION_IGNORED},
	{"shm-id", required_argument, NULL, OPTION_IGNORED},
	{"single-file-segments", no_argument, NULL, OPTION_IGNORED},
	{"tpoint-group", required_argument, NULL, OPTION_IGNORED},
	{"tpoint-group-mask", required_argument, NULL, OPTION_IGNORED},
	{"vfio-vf-token", required_argument, NULL, OPTION_IGNORED},
	{0},
};

static const char usage[] =
	"Usage: nvmf_tgt [options]\n"
	"The Keelway NVMe over Fabrics, iSCSI and vhost target.\n"
	"Configure it with a file, with keelway, or with keelway-rpc (rpc.py).\n"
	"\n"
	"  -m, --cpumask MASK         cores for I/O: 0xF or [0,2-5] (default: the first allowed)\n"
	"      --lcores LIST          the same in DPDK's form: 0,2-5 or (0-1)@(4-5)\n"
	"      --always-poll          never sleep, for the lowest latency after a pause\n"
	"      --interrupt-mode       sleep when idle (the default)\n"
	"  -c, --config, --json FILE  load SPDK's JSON or INI, or nvmetcli's JSON\n"
	"      --json-ignore-init-errors\n"
	"                             carry on past entries that fail\n"
	"      --state FILE           save every change there, and restore it at start\n"
	"      --plugin FILE.so|NAME  load a plugin; may be repeated\n"
	"  -r, --rpc-socket PATH      the RPC socket (default: /var/tmp/spdk.sock)\n"
	"      --takeover             replace the target on that socket, keeping its hosts\n"
	"      --scsi-guests-reconnect\n"
	"                             let --takeover disconnect virtio-scsi guests\n"
	"      --background           return once the target is ready, and leave it running\n"
	"      --wait-for-rpc         wait for framework_start_init\n"
	"      --rpcs-allowed A,B     let clients call only these methods\n"
	"      --no-rpc-server        open no RPC socket\n"
	"  -S DIR                     make vhost sockets here (default: the working directory)\n"
	"  -f FILE                    write the process ID to this file\n"
	"      --metrics ADDRESS:PORT serve Prometheus metrics there, at /metrics\n"
	"  -L, --logflag NAME         write a component's debug lines, or those of all\n"
	"      --silence-noticelog    write only warnings and errors to standard error\n"
	"  -v, --version\n"
	"  -h, --help\n"
	"\n"
	"SPDK's options for memory, PCI, tracing and the main core are accepted and ignored.\n";

/* The options that only mean something beside the others. */
struct choices {
	const char *cpumask;
	const char *lcores;
	bool interrupt_mode;
	bool no_rpc_server;
};

KW_PRINTF(1) _Noreturn static void refuse(const char *format, ...)
{
	va_list values;

	fputs("nvmf_tgt: ", stderr);
	va_start(values, format);
	vfprintf(stderr, format, values);
	va_end(values);
	fputc('\n', stderr);
	exit(EXIT_USAGE);
}

static void enable_log_flag(const char *name)
{
	char names[512] = "";
	size_t used = 0;

	if (kw_log_flag_set(name, true)) {
		kw_log_set_level(KW_LOG_STDERR, KW_LOG_DEBUG);
		return;
	}
	for (struct kw_log_flag *flag = kw_log_flags(); flag && used < sizeof(names);
	     flag = flag->next)
		used += (size_t)snprintf(names + used, sizeof(names) - used, " %s", flag->name);
	refuse("--logflag is '%s', but must be one of: all%s", name, names);
}

/* The length of a number, a range, or a group in parentheses. */
static size_t set_length(const char *text)
{
	size_t inside = text[0] == '(' ? strspn(text + 1, "0123456789-,") : 0;

	if (inside > 0 && text[inside + 1] == ')')
		return inside + 2;
	return strspn(text, "0123456789-");
}

/* Items are `logical[@cpus]`. A reactor has a core to itself, so only the CPUs matter. */
static int parse_lcores(const char *text, cpu_set_t *cpus, struct kw_error *err)
{
	CPU_ZERO(cpus);
	do {
		size_t length = set_length(text);
		char list[1024];
		cpu_set_t item;

		if (length > 0 && text[length] == '@') {
			text += length + 1;
			length = set_length(text);
		}
		if (length == 0 || (text[length] != ',' && text[length] != '\0'))
			return kw_fail(err, -1, "write it like 0,2-5 or (0-1)@(4-5)");
		int margin = text[0] == '(';

		snprintf(list, sizeof(list), "[%.*s]", (int)length - 2 * margin, text + margin);
		if (kw_cpuset_parse(list, &item, err) != 0)
			return -1;
		CPU_OR(cpus, cpus, &item);
		text += length;
	} while (*text++ == ',');
	return 0;
}

/* SPDK's default is core 0, which a container may not have been given. */
static void choose_first_allowed(cpu_set_t *cpus)
{
	cpu_set_t allowed;
	int cpu = 0;

	if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
		while (!CPU_ISSET(cpu, &allowed))
			cpu++;
	}
	CPU_ZERO(cpus);
	CPU_SET(cpu, cpus);
}

static void choose_cpus(const struct choices *choices, cpu_set_t *cpus)
{
	struct kw_error err;

	if (choices->cpumask && choices->lcores)
		refuse("--cpumask and --lcores both choose the cores; give only one");
	if (choices->cpumask && kw_cpuset_parse(choices->cpumask, cpus, &err) != 0)
		refuse("--cpumask: %s", err.message);
	if (choices->lcores && parse_lcores(choices->lcores, cpus, &err) != 0)
		refuse("--lcores '%s': %s", choices->lcores, err.message);
	if (!choices->cpumask && !choices->lcores)
		choose_first_allowed(cpus);
}

static void take_option(int option, struct kw_tgt_options *options, struct choices *choices)
{
	switch (option) {
	case 'm':
		choices->cpumask = optarg;
		break;
	case OPTION_LCORES:
		choices->lcores = optarg;
		break;
	case OPTION_ALWAYS_POLL:
		options->reactors.always_poll = true;
		break;
	case OPTION_INTERRUPT_MODE:
		choices->interrupt_mode = true;
		break;
	case 'c':
		if (options->config_path)
			refuse("'%s' is a second configuration file; give only one", optarg);
		options->config_path = optarg;
		break;
	case OPTION_STATE:
		if (options->state_path)
			refuse("'%s' is a second state file; give only one", optarg);
		options->state_path = optarg;
		break;
	case OPTION_IGNORE_ERRORS:
		options->config.ignore_errors = true;
		break;
	case OPTION_PLUGIN:
		if (options->plugin_count == KW_TGT_MAX_PLUGINS)
			refuse("--plugin is given more than %d times", KW_TGT_MAX_PLUGINS);
		options->plugins[options->plugin_count++] = optarg;
		break;
	case 'r':
		options->rpc_socket = optarg;
		break;
	case OPTION_TAKEOVER:
		options->takeover = true;
		break;
	case OPTION_SCSI_GUESTS_RECONNECT:
		options->scsi_guests_reconnect = true;
		break;
	case OPTION_BACKGROUND:
		options->background = true;
		break;
	case OPTION_WAIT_FOR_RPC:
		options->config.stay_in_startup = true;
		break;
	case OPTION_RPCS_ALLOWED:
		options->rpcs_allowed = optarg;
		break;
	case OPTION_NO_RPC_SERVER:
		choices->no_rpc_server = true;
		break;
	case 'S':
		options->vhost_directory = optarg;
		break;
	case 'f':
		options->pid_path = optarg;
		break;
	case OPTION_METRICS:
		options->metrics_address = optarg;
		break;
	case 'L':
		enable_log_flag(optarg);
		break;
	case OPTION_SILENCE_NOTICES:
		kw_log_set_level(KW_LOG_STDERR, KW_LOG_WARNING);
		break;
	case 'v':
		puts("Keelway " KW_VERSION);
		exit(EXIT_SUCCESS);
	case 'h':
		fputs(usage, stdout);
		exit(EXIT_SUCCESS);
	case '?':
		refuse("--help lists the options");
	default:
		break;
	}
}

void kw_tgt_parse_options(int argc, char **argv, struct kw_tgt_options *options)
{
	struct choices choices = {0};
	int option;

	*options = (struct kw_tgt_options){.rpc_socket = "/var/tmp/spdk.sock"};
	while ((option = getopt_long(argc, argv, short_options, long_options, NULL)) != -1)
		take_option(option, options, &choices);
	if (optind < argc)
		refuse("'%s' is not an option; a configuration file follows -c", argv[optind]);
	if (choices.interrupt_mode && options->reactors.always_poll)
		refuse("--interrupt-mode and --always-poll contradict each other; give only one");
	if (choices.no_rpc_server && options->config.stay_in_startup)
		refuse("--wait-for-rpc would wait for ever with --no-rpc-server; give only one");
	if (choices.no_rpc_server && options->takeover)
		refuse("--takeover needs the RPC socket, so it contradicts --no-rpc-server");
	if (choices.no_rpc_server)
		options->rpc_socket = NULL;
	choose_cpus(&choices, &options->reactors.cpus);
}

#include "options.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXIT_USAGE 2
#define DEPTH_MAX 65535
#define QUEUES_MAX 1024
#define IO_SIZE_MAX (1024 * KW_MIB)
#define QUEUE_SIZE_MIN_DEFAULT 128
#define ZIPF_THETA_MAX 10
#define NOT_GIVEN UINT32_MAX

enum {
	FLAG_QUEUE_SIZE = 256,
	FLAG_VERIFY,
	FLAG_JSON,
	FLAG_ALWAYS_POLL,
	FLAG_VERSION,
	FLAG_NO_HUGE,
	FLAG_IOVA_MODE,
	FLAG_DHCHAP_KEY,
	FLAG_DHCHAP_CTRLR_KEY,
	FLAG_PSK_PATH,
	FLAG_TLS_VERSION,
	FLAG_TLS_TUNING,
};

static const struct flag {
	int key;
	const char *name;
	const char *value; /* NULL if it takes none. */
	const char *help;  /* NULL if it is not shown. */
} flags[] = {
	{'r', "transport", "ID",
	 "'trtype:TCP|RDMA traddr:A trsvcid:P [subnqn:N] [ns:1]' or 'trtype:PCIe traddr:A'; "
	 "repeatable"},
	{'q', "io-depth", "N", "I/Os in flight for each namespace and core"},
	{'o', "io-size", "BYTES", "size of an I/O: 512, 4k, 1M"},
	{'w', "io-pattern", "NAME", "read, write, rw, randread, randwrite or randrw"},
	{'M', "rwmixread", "PERCENT", "share of reads, for rw and randrw"},
	{'t', "time", "SECONDS", "how long to measure"},
	{'d', "number-ios", "N", "stop after N I/Os for each namespace and core"},
	{'a', "warmup-time", "SECONDS", "run this long before measuring"},
	{'F', "zipf", "THETA", "skew random offsets towards the start"},
	{'c', "core-mask", "MASK", "cores, as 0xF or [0,2-5] (default 0x1)"},
	{'P', "num-qpairs", "N", "I/O queues for each namespace and core (default 1)"},
	{FLAG_QUEUE_SIZE, "io-queue-size", "N", "commands that one queue may hold"},
	{'H', "enable-tcp-hdgst", NULL, "use header digests"},
	{'I', "enable-tcp-ddgst", NULL, "use data digests"},
	{FLAG_DHCHAP_KEY, "dhchap-key", "FILE", "authenticate with the key in this file"},
	{FLAG_DHCHAP_CTRLR_KEY, "dhchap-ctrlr-key", "FILE", "make the target prove this one too"},
	{FLAG_PSK_PATH, "psk-path", "FILE", "use TLS, with the key in this file"},
	{'k', "keepalive", "MS", "keep-alive time-out (default 10000)"},
	{'Q', "continue-on-error", "N", "carry on after errors, and log one in N"},
	{'L', "enable-sw-latency-tracking", NULL, "print percentiles; -LL adds the histogram"},
	{FLAG_VERIFY, "verify", NULL, "check what is read, and read back all that was written"},
	{FLAG_JSON, "json", NULL, "print the results as JSON"},
	{FLAG_ALWAYS_POLL, "always-poll", NULL, "never sleep while waiting for the target"},
	{'T', "logflag", "NAME", "turn on a component's debug log"},
	{FLAG_VERSION, "version", NULL, "print the version"},
	{'h', "help", NULL, "print this text"},
	{'n', NULL, "N", NULL}, /* SPDK 19.10's -P. */
	{'S', "default-sock-impl", "NAME", NULL},
	{FLAG_TLS_VERSION, "tls-version", "N", NULL},
	/* SPDK's tuning, which means nothing here. */
	{'s', "hugemem-size", "MB", NULL},
	{'i', "shmem-grp-id", "ID", NULL},
	{'g', "mem-single-seg", NULL, NULL},
	{'O', "io-unit-size", "BYTES", NULL},
	{'A', "buffer-alignment", "BYTES", NULL},
	{'C', "max-completion-per-poll", "N", NULL},
	{FLAG_TLS_TUNING, "enable-ktls", NULL, NULL},
	{FLAG_TLS_TUNING, "disable-ktls", NULL, NULL},
	{FLAG_TLS_TUNING, "psk-identity", "ID", NULL},
	{FLAG_NO_HUGE, "no-huge", NULL, NULL},
	{FLAG_IOVA_MODE, "iova-mode", "MODE", NULL},
};

static bool has_short_form(const struct flag *flag)
{
	return flag->key < FLAG_QUEUE_SIZE;
}

static void print_help(void)
{
	puts("usage: nvme_perf -r ID -q N -o BYTES -w NAME -t SECONDS [OPTION]...\n\n"
	     "Measures NVMe namespaces. Patterns that write destroy their data.\n"
	     "An ID without a subnqn means every subsystem that discovery finds there.\n");
	for (const struct flag *flag = flags; flag->help; flag++) {
		char name[64];

		snprintf(name, sizeof(name), "%s %s", flag->name, flag->value ? flag->value : "");
		if (has_short_form(flag))
			printf("  -%c, --%-27s %s\n", flag->key, name, flag->help);
		else
			printf("      --%-27s %s\n", name, flag->help);
	}
}

KW_PRINTF(1) static _Noreturn void refuse(const char *format, ...)
{
	va_list args;

	fputs("nvme_perf: ", stderr);
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputs("\nTry 'nvme_perf --help'.\n", stderr);
	exit(EXIT_USAGE);
}

/* Takes k, m and g for powers of 1024. */
static uint64_t parse_number(const char *flag, const char *text, uint64_t min, uint64_t max)
{
	static const char units[] = "kmg";
	char *end;

	errno = 0;
	uint64_t value = strtoull(text, &end, 10);
	const char *unit = *end ? strchr(units, tolower((unsigned char)*end)) : NULL;
	unsigned int shift = unit ? 10 * (unsigned int)(unit - units + 1) : 0;

	if (!isdigit((unsigned char)text[0]) || errno || end[unit != NULL] != '\0' ||
	    value > max >> shift || value << shift < min)
		refuse("%s '%s': give a whole number from %" PRIu64 " to %" PRIu64, flag, text, min,
		       max);
	return value << shift;
}

static double parse_theta(const char *text)
{
	char *end;
	double theta = strtod(text, &end);

	if (end == text || *end || isnan(theta) || theta < 0 || theta > ZIPF_THETA_MAX)
		refuse("-F '%s': give a number from 0 to %d, such as 1.2", text, ZIPF_THETA_MAX);
	return theta;
}

static void add_id(struct perf_options *options, const char *text)
{
	struct kw_transport_id *id = &options->ids[options->id_count++];
	struct kw_error err;

	if (kw_transport_id_parse(id, text, &err) < 0)
		refuse("-r '%s': %s", text, err.message);
	if (id->ns[0]) {
		/* Leave only digits there. */
		uint64_t nsid = parse_number("-r ns", id->ns, 1, NVME_NSID_ALL - 1);

		snprintf(id->ns, sizeof(id->ns), "%" PRIu32, (uint32_t)nsid);
	}
}

/* False if the flag is not about the load. */
static bool set_load_flag(struct perf_options *options, int key, const char *text)
{
	switch (key) {
	case 'q':
		options->depth = parse_number("-q", text, 1, DEPTH_MAX);
		return true;
	case 'o':
		options->io_size = parse_number("-o", text, 512, IO_SIZE_MAX);
		return true;
	case 'w':
		options->pattern = text;
		return true;
	case 'M':
		options->read_percent = parse_number("-M", text, 0, 100);
		return true;
	case 't':
		options->time_sec = parse_number("-t", text, 1, INT32_MAX);
		return true;
	case 'd':
		options->io_limit = parse_number("-d", text, 1, INT64_MAX);
		return true;
	case 'a':
		options->warmup_sec = parse_number("-a", text, 0, INT32_MAX);
		return true;
	case 'F':
		options->zipf_theta = parse_theta(text);
		return true;
	case 'P':
	case 'n':
		options->queue_count = parse_number("-P", text, 1, QUEUES_MAX);
		return true;
	case 'Q':
		options->error_interval = parse_number("-Q", text, 1, UINT32_MAX);
		return true;
	case FLAG_VERIFY:
		options->verify = true;
		return true;
	default:
		return false;
	}
}

static struct kw_key *open_key(const char *flag, const char *path, enum kw_secret_kind kind)
{
	char absolute[PATH_MAX];
	struct kw_error err;

	/* Not quoted, in case it is the secret itself. */
	if (!realpath(path, absolute))
		refuse("%s: cannot find the file: %s", flag, kw_strerror(errno));
	struct kw_key *key = kw_key_open(absolute, kind, &err);

	if (!key)
		refuse("%s: %s", flag, err.message);
	return key;
}

static void set_other_flag(struct perf_options *options, int key, const char *text)
{
	struct kw_dhchap_credentials *dhchap = &options->controller.dhchap;
	struct kw_error err;

	switch (key) {
	case 'r':
		add_id(options, text);
		break;
	case 'c':
		if (kw_cpuset_parse(text, &options->reactors.cpus, &err) < 0)
			refuse("-c: %s", err.message);
		break;
	case FLAG_ALWAYS_POLL:
		options->reactors.always_poll = true;
		break;
	case FLAG_QUEUE_SIZE:
		options->controller.queue_size =
			parse_number("--io-queue-size", text, 1, DEPTH_MAX);
		break;
	case 'H':
		options->controller.header_digest = true;
		break;
	case 'I':
		options->controller.data_digest = true;
		break;
	case 'k':
		options->controller.keep_alive_ms = parse_number("-k", text, 0, UINT32_MAX);
		break;
	case 'S':
		options->requires_tls = strcmp(text, "ssl") == 0;
		if (!options->requires_tls && strcmp(text, "posix") != 0 &&
		    strcmp(text, "uring") != 0)
			refuse("-S '%s': choose posix, uring or ssl", text);
		break;
	case FLAG_DHCHAP_KEY:
		kw_key_release(dhchap->key);
		dhchap->key = open_key("--dhchap-key", text, KW_SECRET_DHCHAP);
		break;
	case FLAG_DHCHAP_CTRLR_KEY:
		kw_key_release(dhchap->ctrlr_key);
		dhchap->ctrlr_key = open_key("--dhchap-ctrlr-key", text, KW_SECRET_DHCHAP);
		break;
	case FLAG_PSK_PATH:
		kw_key_release(options->controller.psk);
		options->controller.psk = open_key("--psk-path", text, KW_SECRET_TLS);
		break;
	case FLAG_TLS_VERSION:
		if (strcmp(text, "0") != 0 && strcmp(text, "13") != 0)
			refuse("--tls-version '%s': there is only TLS 1.3, which is 13", text);
		break;
	case 'L':
		options->latency_detail++;
		break;
	case FLAG_JSON:
		options->json = true;
		break;
	case 'T':
		if (!kw_log_flag_set(text, true))
			refuse("-T '%s': there is no such component; 'all' means every one", text);
		kw_log_set_level(KW_LOG_STDERR, KW_LOG_DEBUG);
		break;
	case FLAG_VERSION:
		puts("nvme_perf (Keelway) " KW_VERSION);
		exit(EXIT_SUCCESS);
	case 'h':
		print_help();
		exit(EXIT_SUCCESS);
	case '?':
		refuse("the command line is not valid");
	default:
		break;
	}
}

static void read_flags(struct perf_options *options, int argc, char **argv)
{
	struct option long_forms[KW_COUNT_OF(flags) + 1] = {0};
	char short_forms[2 * KW_COUNT_OF(flags) + 1] = "";
	struct option *next_long = long_forms;
	char *next_short = short_forms;

	for (const struct flag *flag = flags; flag < flags + KW_COUNT_OF(flags); flag++) {
		if (flag->name)
			*next_long++ = (struct option){flag->name, !!flag->value, NULL, flag->key};
		if (has_short_form(flag))
			next_short +=
				sprintf(next_short, "%c%s", flag->key, flag->value ? ":" : "");
	}
	for (int key; (key = getopt_long(argc, argv, short_forms, long_forms, NULL)) != -1;) {
		if (!set_load_flag(options, key, optarg))
			set_other_flag(options, key, optarg);
	}
	if (optind < argc)
		refuse("'%s' is not a flag; put a transport ID in quotes", argv[optind]);
}

static void apply_pattern(struct perf_options *options)
{
	const char *kind = options->pattern;

	options->random = strncmp(kind, "rand", strlen("rand")) == 0;
	if (options->random)
		kind += strlen("rand");

	if (strcmp(kind, "read") == 0)
		options->read_percent = 100;
	else if (strcmp(kind, "write") == 0)
		options->read_percent = 0;
	else if (strcmp(kind, "rw") != 0)
		refuse("-w '%s': choose read, write, rw, randread, randwrite or randrw",
		       options->pattern);
	else if (options->read_percent == NOT_GIVEN)
		refuse("-w %s needs -M, the percentage of reads", options->pattern);
}

static void check(struct perf_options *options)
{
	if (options->requires_tls && !options->controller.psk)
		refuse("-S ssl needs a key; give --psk-path");
	if (options->id_count == 0)
		refuse("-r is missing; give the target, as in "
		       "-r 'trtype:TCP traddr:127.0.0.1 trsvcid:4420'");
	if (!options->depth)
		refuse("-q is missing; give the number of I/Os in flight");
	if (!options->io_size)
		refuse("-o is missing; give the size of an I/O");
	if (!options->pattern)
		refuse("-w is missing; give a pattern, such as randread");
	if (!options->time_sec && !options->io_limit)
		refuse("-t is missing; give the seconds to run, or -d for a number of I/Os");
	apply_pattern(options);

	if (options->io_limit && options->warmup_sec)
		refuse("-d counts from the first I/O, so it cannot go with -a; remove one");
	if (options->zipf_theta > 0 && !options->random)
		refuse("-F skews random offsets, but -w %s has none; remove it", options->pattern);
	if (options->verify && options->read_percent == 100)
		refuse("--verify checks what this run writes; choose a pattern that writes");
}

void perf_options_parse(struct perf_options *options, int argc, char **argv)
{
	*options = (struct perf_options){
		.ids = calloc(argc, sizeof(*options->ids)),
		.read_percent = NOT_GIVEN,
		.queue_count = 1,
		/* A retry would hide an error, and a long wait would pass for latency. */
		.controller = {.retry_count = 0,
			       .loss_timeout_sec = -1,
			       .reconnect_delay_sec = 1,
			       .fast_io_fail_sec = 1,
			       .io_queues = QUEUES_MAX},
	};
	if (!options->ids)
		refuse("out of memory");
	CPU_SET(0, &options->reactors.cpus);
	read_flags(options, argc, argv);
	check(options);
	if (!options->controller.queue_size)
		options->controller.queue_size = KW_MAX(options->depth, QUEUE_SIZE_MIN_DEFAULT);
}

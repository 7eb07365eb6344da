/* nvme_perf: a load generator on the NVMe host, with no block layer in between. */
#include "report.h"

#include <stdio.h>
#include <stdlib.h>

static int measure(const struct perf_options *options, const struct perf_devices *devices,
		   struct kw_error *err)
{
	struct perf_run run;
	int result = -1;

	if (perf_run_init(&run, options, devices, err) == 0 && perf_run_measure(&run, err) == 0 &&
	    perf_report(&run, err) == 0)
		result = perf_run_errors(&run) > 0 ? EXIT_FAILURE : EXIT_SUCCESS;
	perf_run_free(&run);
	return result;
}

/* Returns the exit status, or -1 with `err` set. */
static int attach_and_measure(const struct perf_options *options, struct kw_error *err)
{
	struct perf_devices devices = {0};

	if (kw_reactors_start(&options->reactors, err) < 0)
		return -1;
	int result = perf_devices_attach(&devices, options, err);
	if (result == 0)
		result = measure(options, &devices, err);
	perf_devices_detach(&devices);
	kw_reactors_stop();
	return result;
}

int main(int argc, char **argv)
{
	struct perf_options options;
	struct kw_error err;

	kw_log_set_level(KW_LOG_STDERR, KW_LOG_WARNING);
	perf_options_parse(&options, argc, argv);

	int result = attach_and_measure(&options, &err);
	kw_key_release(options.controller.psk);
	kw_dhchap_credentials_release(&options.controller.dhchap);
	free(options.ids);
	if (result >= 0)
		return result;
	kw_log(KW_LOG_ERROR, "%s", err.message);
	return EXIT_FAILURE;
}

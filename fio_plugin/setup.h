/* From a job's options to bdevs that are ready for it. */
#pragma once

#include "fio_api.h"

#include "util/util.h"

struct kw_fio_options {
	struct thread_data *td; /* fio keeps this here. */
	char *conf;
	char *json_conf;
	char *plugins;
	char *log_flags;
	char *rpc_listen_addr;
	char *env_context;
	unsigned int mem;
	unsigned int single_seg;
	unsigned int initial_zone_reset;
	unsigned int zone_append;
};

extern struct fio_option kw_fio_option_table[];

/*
 * Loads the configuration if no job has, expands filename=*, checks the job against its bdevs and
 * gives fio their sizes. May be repeated.
 */
int kw_fio_prepare(struct thread_data *td, struct kw_error *err);

/* The daemon's command line. */
#pragma once

#include "config/config.h"
#include "reactor/reactor.h"

struct kw_tgt_options {
	struct kw_reactor_options reactors;
	struct kw_config_options config;
	const char *config_path;
	const char *rpc_socket; /* NULL for none. */
};

/* Also applies the options of the log. Exits after --help or --version, and with 2 on a mistake. */
void kw_tgt_parse_options(int argc, char **argv, struct kw_tgt_options *options);

/* The daemon's command line. */
#pragma once

#include "config/config.h"
#include "reactor/reactor.h"

#define KW_TGT_MAX_PLUGINS 64

struct kw_tgt_options {
	struct kw_reactor_options reactors;
	struct kw_config_options config;
	const char *config_path;
	const char *state_path;
	const char *rpc_socket; /* NULL for none. */
	bool takeover;
	bool scsi_guests_reconnect;
	bool background;
	const char *rpcs_allowed; /* NULL for all. */
	const char *vhost_directory;
	const char *pid_path;
	const char *metrics_address; /* NULL for none. */
	const char *plugins[KW_TGT_MAX_PLUGINS];
	unsigned int plugin_count;
};

/* Also applies the options of the log. Exits after --help or --version, and with 2 on a mistake. */
void kw_tgt_parse_options(int argc, char **argv, struct kw_tgt_options *options);

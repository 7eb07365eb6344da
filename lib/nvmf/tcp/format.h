/* What pack.c and unpack.c agree on. */
#pragma once

#include "nvmf/handover/requests.h"
#include "nvmf/tcp/tcp.h"

/* How far a command has come, whatever it was waiting for. */
enum kw_tcp_stage {
	KW_TCP_PARSED,	   /* No data has moved or been asked for. */
	KW_TCP_IN_CAPSULE, /* Its capsule's data is arriving. */
	KW_TCP_SOLICITED,  /* Its R2T has left, at least in part. */
	KW_TCP_FILLED,	   /* It has the host's data, and has not been executed. */
	KW_TCP_ANSWERED,   /* Nothing of its answer has left. */
	KW_TCP_STAGES,
};

extern const char *const kw_tcp_stage_names[KW_TCP_STAGES];
extern const struct kw_field kw_tcp_connection_fields[];

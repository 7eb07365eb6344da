/* The NVMe over Fabrics target. It is configured through its RPC methods. */
#pragma once

#include <stdbool.h>

/*
 * With the control lock: closes every listener and connection and removes every subsystem, waiting
 * a bounded time. False if some I/O never came back.
 */
bool kw_nvmf_shutdown(void);

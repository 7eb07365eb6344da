/* Addresses that a client gives, which may be names. */
#pragma once

#include "net/net.h"

/*
 * kw_address_resolve() for a handler. Only a name makes it wait as kw_rpc_begin_wait() does, so
 * look objects up afterwards. A call with a numeric address is not overtaken.
 */
int kw_rpc_resolve(union kw_address *address, int family, const char *host, const char *port,
		   struct kw_error *err);

#include "rpc/resolve.h"
#include "rpc/rpc.h"

int kw_rpc_resolve(union kw_address *address, int family, const char *host, const char *port,
		   struct kw_error *err)
{
	bool may_wait = kw_address_parse(address, host, NULL, err) < 0;

	if (may_wait)
		kw_rpc_begin_wait();
	int result = kw_address_resolve(address, family, host, port, err);

	if (may_wait)
		kw_rpc_end_wait();
	return result;
}

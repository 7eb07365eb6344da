/* The iSCSI target, as a program sees it. RPC methods configure it. */
#pragma once

#include <stdbool.h>

/* With the control lock: closes every portal and session. False if I/O has yet to drain. */
bool kw_iscsi_shutdown(void);

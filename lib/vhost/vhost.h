/* vhost-user devices for local virtual machines, as the daemon sees them. The rest is RPC. */
#pragma once

#include <stdbool.h>

/* Where sockets are made, if not in the working directory. Keeps the pointer. */
void kw_vhost_set_directory(const char *path);
/* The operator's word for it, without which no target with such a guest is taken over. */
void kw_vhost_expect_scsi_guests_to_reconnect(bool they_do);
/* With the control lock: removes every controller. False if some I/O never came back. */
bool kw_vhost_shutdown(void);

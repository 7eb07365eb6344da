/* Live upgrade: the daemon's two roles in it. lib/handover/handover.h has the steps. */
#pragma once

#include "config/config.h"

#define KW_UPGRADE_METHOD "framework_hand_over"

/* The predecessor */

typedef int kw_upgrade_check_fn(pid_t successor, struct kw_error *err);

/* From now on a successor that passes the check may ask for this process's work, and so end it. */
void kw_upgrade_allow(kw_upgrade_check_fn *check);
/* Ends a hand-over that is under way, and allows no other. Does not return if that committed. */
void kw_upgrade_forbid(void);

/* The successor. None of these is called with the control lock. */

/* Asks the daemon at this RPC socket for its configuration and its kept descriptors. */
int kw_takeover_begin(const char *rpc_socket, struct kw_error *err);
/* Makes that configuration's calls, in place of kw_config_load(). */
int kw_takeover_configure(struct kw_error *err);
/* Returns 0 once the hosts are ours. */
int kw_takeover_commit(struct kw_error *err);
/* Waits for the predecessor to exit, and opens what it had to give up. */
void kw_takeover_finish(void);
/*
 * True if a takeover has begun and not committed, which it now never will. Exit at once then: a
 * shutdown would close what is still the predecessor's. `cause` is for its log, and may be NULL.
 */
bool kw_takeover_abandon(const struct kw_error *cause);

/* The daemon as a service: what it tells systemd, and the command that started it. */
#pragma once

#include "util/util.h"

#include <sys/types.h>

/* Logs to syslog too, unless standard error leads to the journal already. */
void kw_service_open_log(void);
/* Goes on in a new process. The caller's exits with 0 once that is ready, or with 1 if it ends. */
void kw_service_detach(void);
void kw_service_report_ready(void);
void kw_service_report_stopping(void);
/* While a successor maps its memory. The kernel would choose the larger process, which serves. */
void kw_service_offer_to_oom_killer(bool is_offered);
int kw_service_check_successor(pid_t successor, struct kw_error *err);

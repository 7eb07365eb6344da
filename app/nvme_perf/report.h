/* The results of a run, on standard output. */
#pragma once

#include "run.h"

/* Fails if they could not be written. */
int perf_report(const struct perf_run *run, struct kw_error *err);

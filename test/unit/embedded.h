/* Runs a cmocka test as a reactor of its own, which moves only when the test polls it. */
#pragma once

#include "reactor/reactor.h"
#include "unit.h"

static inline int embed_reactor(void **state)
{
	struct kw_error err;

	return kw_reactor_embed(&err);
}

static inline int leave_reactor(void **state)
{
	kw_reactor_leave();
	return 0;
}

#define embedded_test(test) cmocka_unit_test_setup_teardown(test, embed_reactor, leave_reactor)

/* For tests whose own thread is control code instead. */
static inline int start_one_reactor(void **state)
{
	struct kw_reactor_options options = {0};
	struct kw_error err;
	int cpu = sched_getcpu();

	CPU_SET(cpu, &options.cpus);
	return kw_reactors_start(&options, &err);
}

static inline int stop_reactors(void **state)
{
	kw_reactors_stop();
	return 0;
}

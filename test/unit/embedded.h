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

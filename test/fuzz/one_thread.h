/*
 * Runs a pinned reactor, the service reactor, control code and the workers on the calling thread,
 * so that an input takes the same course each time. Between steps the caller is control code, and
 * must not call anything that waits for another thread, as kw_control_wait() does.
 */
#pragma once

#include "reactor/reactor.h"
#include "rpc/rpc.h"

void one_thread_start(void);
/* Gives each of them one turn. False if none had anything to do. */
bool one_thread_step(void);
/* Runs everything until nothing is left but timers. */
void one_thread_settle(void);
/* Brings every timer so much nearer, and settles. The clock itself does not move. */
void one_thread_skip(uint32_t ms);
/* Sleeps until the service reactor has work, as from a real thread, and runs one pass of it. */
void one_thread_await_service(void);
/* Skips time until `done`. Aborts if that takes too long. */
void one_thread_finish(bool (*done)(void));

/* Calls a method that must succeed. Its parameters are JSON text, with ' for ". */
void one_thread_rpc(const char *method, const char *format, ...) KW_PRINTF(2);
/* Puts a key with this text on the ring. */
void one_thread_add_key(const char *name, const char *text);

#define HOST_KEY "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
#define CTRLR_KEY "DHHC-1:03:ICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj/jBqb2:"

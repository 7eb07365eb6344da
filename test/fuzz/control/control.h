/* What the targets of the control plane share. */
#pragma once

#include "../fuzz.h"
#include "rpc/rpc.h"

/* common.c */

/* Silences the log, and keeps any method's name from loading a plugin. */
void control_prepare(void);
/* Requires a code and a message. The error was zeroed before the call that failed. */
void require_explanation(const struct kw_error *err);
/* Aborts with the error's message unless the step went well. */
void require_success(bool went_well, const struct kw_error *err);
/* Aborts with both texts unless the values are equal. */
void require_equal(const json_t *one, const json_t *other);
/* The text has ' for ". */
json_t *parse_quoted(const char *text);
/* The input with a NUL after it, for the caller to free. */
char *text_of(const uint8_t *data, size_t size);
/* The text of a reservation file. If the value has a checksum of 0, it gets the right one. */
char *seal_reservations(json_t *file);

/* mutator.c */

/* libFuzzer's, which the programs that only replay lack. */
__attribute__((weak)) size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned int seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
				 size_t other_size, uint8_t *out, size_t max_size,
				 unsigned int seed);

/* config.c */

/* Reads a file of any format as far as its checked calls. None of them is made. */
void check_config(const uint8_t *data, size_t size);
/* The same for the calls of a state file. */
void check_restoring(json_t *calls);

/* methods.c */

/* From now on, a client's call is only decoded unless it is known to stay inside the process. */
void confine_clients(void);
/* Requires that the saved configuration makes itself again, and deletes all that is in it. */
void check_and_undo_calls(void);

/* texts.c */

/* Gives the input to each parser of a parameter's text. */
void check_texts(const uint8_t *data, size_t size);

/* frames.c */

/* False if the input does not begin as a message of the hand-over does. */
bool check_frames(const uint8_t *data, size_t size);

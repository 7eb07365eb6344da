/* jansson, made safe for when memory runs out. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Use these in place of json_loadb() and json_dumps(). */
json_t *kw_json_read(const char *text, size_t length, size_t flags, json_error_t *error);
char *kw_json_write(const json_t *value, size_t flags);

/* Whether a value that this thread has built since it last asked may lack a part. */
bool kw_json_ran_out(void);
/* Before building a value, so that no earlier failure counts against it. */
void kw_json_forget_failures(void);

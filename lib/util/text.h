/* Text of any length, written with stdio. */
#pragma once

#include <stdio.h>

/*
 * As open_memstream(), which loses bytes unnoticed when memory runs out. Here fclose() then fails,
 * and leaves NULL and 0. Only fclose() sets the two.
 */
FILE *kw_text_open(char **text, size_t *length);

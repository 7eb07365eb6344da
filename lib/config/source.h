/* Configuration files and their translation into calls, for this folder alone. */
#pragma once

#include "config/config.h"

#include <errno.h>

/* A whole file, ending in a NUL and holding no other, with no BOM and only '\n' to end a line. */
struct kw_source {
	const char *path;
	char *text;
	size_t length;
};

/* The caller frees `text`, even after a failure. */
int kw_source_read(struct kw_source *source, const char *path, struct kw_error *err);
int kw_source_read_up_to(struct kw_source *source, const char *path, unsigned int max_mib,
			 struct kw_error *err);

/* Fills in an error that begins with the file, line and column of the byte at `offset`. */
#define kw_source_fail(source, offset, err, ...) \
	(kw_error_set(err, -EINVAL, __VA_ARGS__), kw_source_blame(source, offset, err), -1)

void kw_source_blame(const struct kw_source *source, size_t offset, struct kw_error *err);
unsigned kw_source_line(const struct kw_source *source, size_t offset);
/* Fails if a curly quote or an invisible character, as documents have them, is at `offset`. */
int kw_source_check_typography(const struct kw_source *source, size_t offset, struct kw_error *err);

static inline int kw_config_no_memory(struct kw_error *err)
{
	return kw_fail(err, -ENOMEM, "no memory for the configuration");
}

/*
 * Each format appends to `calls` objects with these members:
 *   method, params  as on the wire; `params` may be missing
 *   subsystem       the one that the file puts the call under
 *   line            where the call begins
 *   lines           optional: the line of each parameter, if the file calls them by other names
 *   may_be_absent   optional: true if a device that is not there is only logged
 */
int kw_json_translate(const struct kw_source *source, json_t *calls, struct kw_error *err);
int kw_ini_translate(const struct kw_source *source, json_t *calls, struct kw_error *err);

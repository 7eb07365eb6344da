/* What the files of this folder share. */
#pragma once

#include "bdev/stack/stack.h"

#include <assert.h>
#include <keelway/bdev.h>

/* A public call, record, reactor or I/O is the internal one under another name, as is an error. */

static_assert(sizeof(struct keelway_error) == sizeof(struct kw_error), "they are cast");
static_assert(offsetof(struct keelway_error, message) == offsetof(struct kw_error, message),
	      "they are cast");

static inline struct kw_error *kw_own_error(struct keelway_error *err)
{
	return (struct kw_error *)err;
}

static inline struct keelway_error *kw_public_error(struct kw_error *err)
{
	return (struct keelway_error *)err;
}

static inline const struct kw_args *kw_call_args(const struct keelway_call *call)
{
	return (const struct kw_args *)call;
}

/* note.c */

/* Reads the file, and runs none of it. Fails unless it is a plugin for this library. */
int kw_plugin_check_file(const char *path, struct kw_error *err);

/* methods.c (control code) */

struct kw_plugin_methods;

/* Checks and translates the descriptions, which may be NULL. */
struct kw_plugin_methods *kw_plugin_methods_create(const struct keelway_method *described,
						   struct kw_error *err);
/* Either of these follows. */
void kw_plugin_methods_register(const struct kw_plugin_methods *methods);
void kw_plugin_methods_destroy(struct kw_plugin_methods *methods);

bool kw_call_has_param(const struct keelway_call *call, const char *name);
/* The parameter for which keelway_arg_string() gave this very pointer, or NULL. */
const char *kw_call_param_of(const struct keelway_call *call, const char *value);

/* bdev.c and io.c */

struct keelway_bdev {
	union {
		struct kw_bdev bdev;
		struct kw_stacked stacked; /* Its `base` is NULL unless the bdev is. */
	};
	struct kw_bdev_ops own_ops;
	const struct keelway_bdev_ops *ops;
	void *context;
	struct keelway_record *record;
	json_t *storage_id; /* NULL unless a successor may open it again. */
	bool has_let_go;
};

static_assert(offsetof(struct kw_stacked, bdev) == 0, "the two share it");

static inline struct keelway_bdev *kw_public_bdev(const struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct keelway_bdev, bdev);
}

/* The callbacks for channels and I/O, which every plugin's bdev starts from. */
extern const struct kw_bdev_ops kw_plugin_io_ops;
extern const struct kw_bdev_ops kw_plugin_stacked_io_ops;
kw_status kw_plugin_io_returned(struct kw_io *io, kw_status status);
void kw_plugin_io_redirect(struct kw_io *io, struct kw_io *child);

/* handover.c (control code) */

json_t *kw_plugin_bdev_offer(const struct kw_bdev *own, struct kw_error *err);
/* In a successor: fails if the predecessor's bdev of that name has other storage. */
int kw_plugin_bdev_check_storage(const struct keelway_bdev *bdev, struct kw_error *err);
void kw_plugin_bdevs_let_go(pid_t successor);

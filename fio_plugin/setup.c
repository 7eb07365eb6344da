#include "setup.h"

#include "runtime.h"

#define OPTION(option_name, option_type, field, text)           \
	{                                                       \
		.name = (option_name),                          \
		.lname = (option_name),                         \
		.type = (option_type),                          \
		.off1 = offsetof(struct kw_fio_options, field), \
		.help = (text),                                 \
		.category = FIO_OPT_C_ENGINE,                   \
		.group = FIO_OPT_G_INVALID,                     \
	}

struct fio_option kw_fio_option_table[] = {
	OPTION("spdk_json_conf", FIO_OPT_STR_STORE, json_conf,
	       "JSON or INI file that defines the bdevs"),
	OPTION("spdk_conf", FIO_OPT_STR_STORE, conf, "Another name for spdk_json_conf"),
	OPTION("plugins", FIO_OPT_STR_STORE, plugins,
	       "Plugins that the configuration needs, separated by commas"),
	OPTION("spdk_rpc_listen_addr", FIO_OPT_STR_STORE, rpc_listen_addr,
	       "Socket on which to serve JSON-RPC during the run"),
	OPTION("log_flags", FIO_OPT_STR_STORE, log_flags,
	       "Components whose debug log is wanted, separated by commas"),
	OPTION("spdk_mem", FIO_OPT_INT, mem, "Ignored: memory is taken as needed"),
	OPTION("spdk_single_seg", FIO_OPT_BOOL, single_seg, "Ignored"),
	OPTION("env_context", FIO_OPT_STR_STORE, env_context, "Ignored"),
	OPTION("initial_zone_reset", FIO_OPT_INT, initial_zone_reset, "Must be 0: no zoned bdevs"),
	OPTION("zone_append", FIO_OPT_INT, zone_append, "Must be 0: no zoned bdevs"),
	{0},
};

static int check_options(const struct thread_data *td, struct kw_error *err)
{
	const struct kw_fio_options *options = td->eo;

	if (!td->o.use_thread)
		return kw_fail(err, -EINVAL,
			       "thread=1 is missing; jobs share the bdevs, so they must be threads "
			       "of one process");
	if (td->o.io_submit_mode != IO_MODE_INLINE)
		return kw_fail(err, -EINVAL,
			       "io_submit_mode=offload is not supported, because a job polls its "
			       "own I/O; remove it");
	if (options->conf && options->json_conf)
		return kw_fail(err, -EINVAL,
			       "spdk_conf and spdk_json_conf are both set; keep one of them");
	if (options->initial_zone_reset || options->zone_append)
		return kw_fail(err, -ENOTSUP, "%s is set, but there are no zoned bdevs; remove it",
			       options->zone_append ? "zone_append" : "initial_zone_reset");
	return 0;
}

static void add_bdev(void *td, const char *name)
{
	add_file(td, name, 0, 1);
}

static int expand_wildcard(struct thread_data *td, struct kw_error *err)
{
	if (td->files_index != 1 || strcmp(td->files[0]->file_name, "*") != 0)
		return 0;

	fio_file_free(td->files[0]);
	td->files_index = 0;
	td->files_size = 0;
	td->o.nr_files = 0;
	if (kw_fio_each_bdev(add_bdev, td) == 0)
		return kw_fail(err, -ENODEV, "filename=*: the configuration defines no bdev");
	td->o.open_files = td->o.nr_files;
	return 0;
}

static int check_shape(const struct thread_data *td, const char *name,
		       const struct kw_fio_shape *shape, struct kw_error *err)
{
	const bool uses[DDIR_RWDIR_CNT] = {
		[DDIR_READ] = td_read(td),
		[DDIR_WRITE] = td_write(td),
		[DDIR_TRIM] = td_trim(td),
	};

	if (shape->read_only && (uses[DDIR_WRITE] || uses[DDIR_TRIM]) && !td->o.verify_only)
		return kw_fail(err, -EROFS, "%s is read-only; use rw=read or rw=randread", name);
	if (uses[DDIR_TRIM] && !shape->can_trim)
		return kw_fail(err, -ENOTSUP, "%s cannot trim; choose another rw=", name);
	for (int ddir = 0; ddir < DDIR_RWDIR_CNT; ddir++) {
		if (uses[ddir] && td->o.min_bs[ddir] % shape->block_size != 0)
			return kw_fail(
				err, -EINVAL,
				"bs=%llu does not suit %s; use a multiple of its block size, %u",
				td->o.min_bs[ddir], name, shape->block_size);
	}
	return 0;
}

int kw_fio_prepare(struct thread_data *td, struct kw_error *err)
{
	const struct kw_fio_options *options = td->eo;
	const struct kw_fio_settings settings = {
		.config = options->conf ? options->conf : options->json_conf,
		.plugins = options->plugins,
		.log_flags = options->log_flags,
		.rpc_address = options->rpc_listen_addr,
	};

	if (check_options(td, err) < 0 || kw_fio_start(&settings, err) < 0 ||
	    expand_wildcard(td, err) < 0)
		return -1;

	for (unsigned int i = 0; i < td->files_index; i++) {
		struct fio_file *file = td->files[i];
		struct kw_fio_shape shape;

		if (kw_fio_describe(file->file_name, &shape, err) < 0 ||
		    check_shape(td, file->file_name, &shape, err) < 0)
			return -1;
		file->filetype = FIO_TYPE_BLOCK;
		file->real_file_size = shape.size_bytes;
		fio_file_set_size_known(file);
	}

	/* For this option fio calls fsync() itself, on a descriptor that a bdev does not have. */
	td->o.end_fsync |= td->o.fsync_on_close;
	td->o.fsync_on_close = 0;
	return 0;
}

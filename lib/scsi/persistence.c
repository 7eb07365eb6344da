/* The directory in which each unit has a file for its reservations, and the method that sets it. */
#include "scsi/internal.h"

#include "config/config.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uuid/uuid.h>

/* Leaves room for the names of the files. */
#define DIRECTORY_MAX (PATH_MAX - 128)

static char directory[PATH_MAX];
static struct kw_record *record;

static int adopt(struct kw_scsi_unit *unit, struct kw_saved_reservation *saved,
		 struct kw_error *err)
{
	if (!uuid_is_null(saved->disk_uuid) && uuid_compare(saved->disk_uuid, unit->uuid) != 0)
		return kw_fail(err, -EINVAL, "it is another disk's; move it away");
	/* Unlike NVMe's, it begins anew at power on. */
	saved->state.generation = 0;
	return kw_scsi_unit_restore(unit, saved, err);
}

int kw_scsi_unit_load(struct kw_scsi_unit *unit, struct kw_error *err)
{
	struct kw_saved_reservation saved;
	char uuid[UUID_STR_LEN];
	char path[sizeof(directory) + sizeof(uuid) + sizeof(".json")];

	if (!record)
		return 0;
	uuid_unparse_lower(unit->uuid, uuid);
	snprintf(path, sizeof(path), "%s/%s.json", directory, uuid);
	unit->file = kw_reservation_file_open(path, &saved, err);
	if (unit->file && adopt(unit, &saved, err) == 0)
		return 0;
	kw_error_prefix(err, "reservation file '%.300s'", path);
	return -1;
}

/* Absolute, so that it means the same to a process that starts elsewhere. */
static int resolve(char resolved[PATH_MAX], const char *path, struct kw_error *err)
{
	struct stat status;

	if (realpath(path, resolved) && stat(resolved, &status) == 0) {
		if (!S_ISDIR(status.st_mode))
			errno = ENOTDIR;
		else if (strlen(resolved) > DIRECTORY_MAX)
			errno = ENAMETOOLONG;
		else if (eaccess(resolved, R_OK | W_OK | X_OK) == 0)
			return 0;
	}
	int code = errno;

	return kw_fail(err, -code, "path '%.300s' must be a directory that the daemon can write in",
		       path);
}

static json_t *set_directory(const struct kw_args *args, struct kw_error *err)
{
	char resolved[PATH_MAX];

	if (resolve(resolved, kw_arg_string(args, "path"), err) < 0)
		return NULL;
	if (strcmp(resolved, directory) == 0)
		return json_true();
	if (kw_scsi_unit_next(NULL))
		return kw_rpc_fail(err, -EBUSY,
				   "a SCSI LUN exists; set the directory before adding the first, "
				   "or remove every LUN");
	if (kw_workers_start(err) < 0)
		return NULL;
	/* With these, it comes before the LUNs of every front end. */
	struct kw_record *added = kw_record_add(KW_RECORD_BDEV_OPTIONS, "scsi_set_ptpl_dir",
						json_pack("{ss}", "path", resolved), err);

	if (!added)
		return NULL;
	kw_record_drop(record);
	record = added;
	snprintf(directory, sizeof(directory), "%s", resolved);
	return json_true();
}

static const struct kw_rpc_method persistence_methods[] = {
	{
		.name = "scsi_set_ptpl_dir",
		.help = "Let the reservations of iSCSI and vhost-scsi LUNs persist through a "
			"restart. Call it before adding LUNs.",
		.params =
			(const struct kw_rpc_param[]){
				{"path", KW_PARAM_STRING, "#1", .required = true,
				 .help = "An existing directory, which gets a file for each disk"},
				{0},
			},
		.state = KW_RPC_ANY_STATE,
		.handler = set_directory,
	},
};

KW_RPC_REGISTER(persistence_methods)

/* Devices and their LUNs. */
#include "scsi/internal.h"

#include <errno.h>
#include <stdlib.h>

static LIST_HEAD(, kw_scsi_lun) draining_luns;

int kw_scsi_copy_name(char to[KW_SCSI_NAME_MAX + 1], const char *name, struct kw_error *err)
{
	size_t length = name ? strlen(name) : 0;

	if (length > KW_SCSI_NAME_MAX)
		return kw_fail(err, -EINVAL, "the SCSI name '%s' is longer than %d bytes", name,
			       KW_SCSI_NAME_MAX);
	memcpy(to, name ? name : "", length + 1);
	return 0;
}

void kw_scsi_device_release(struct kw_scsi_device *device)
{
	if (--device->references == 0)
		free(device);
}

/* The claim lasts until the I/O has drained, so no late write meets a new owner's. */
void kw_scsi_lun_release(struct kw_scsi_lun *lun)
{
	if (--lun->references > 0)
		return;
	LIST_REMOVE(lun, draining_link);
	kw_scsi_unit_note_drained(lun->unit);
	kw_bdev_close(lun->handle);
	kw_scsi_device_release(lun->device);
	free(lun);
}

/* LUNs */

const struct kw_bdev_info *kw_scsi_lun_bdev(const struct kw_scsi_device *device, uint32_t lun)
{
	if (lun >= device->options.max_luns || !device->luns[lun])
		return NULL;
	return kw_bdev_handle_info(device->luns[lun]->handle);
}

static void drain_lun(struct kw_scsi_lun *lun)
{
	kw_scsi_unit_leave(lun);
	LIST_INSERT_HEAD(&draining_luns, lun, draining_link);
	kw_scsi_lun_release(lun);
}

uint64_t kw_scsi_lun_remove(struct kw_scsi_device *device, uint32_t lun)
{
	struct kw_scsi_lun *removed = device->luns[lun];
	uint64_t ticket = removed->serial;

	device->luns[lun] = NULL;
	kw_scsi_lun_close_paths(removed);
	drain_lun(removed);
	return ticket;
}

static bool has_drained(void *ticket)
{
	const struct kw_scsi_lun *lun;

	LIST_FOREACH(lun, &draining_luns, draining_link) {
		if (lun->serial == *(const uint64_t *)ticket)
			return false;
	}
	return true;
}

bool kw_scsi_lun_await_drain(uint64_t ticket)
{
	return kw_control_wait(has_drained, &ticket, KW_DRAIN_TIMEOUT_MS);
}

static void on_bdev_event(void *context, enum kw_bdev_event event)
{
	struct kw_scsi_lun *lun = context;
	struct kw_scsi_device *device = lun->device;
	struct kw_scsi_device_options options = device->options;
	uint32_t number = lun->number;

	if (device->luns[number] != lun)
		return;
	if (event == KW_BDEV_RESIZED) {
		kw_scsi_lun_announce(lun, KW_ATTENTION_RESIZED, NULL);
	} else {
		kw_log(KW_LOG_NOTICE, "Removing LUN %u of %s, because its bdev %s is gone", number,
		       device->name, kw_bdev_handle_info(lun->handle)->name);
		kw_scsi_lun_remove(device, number);
	}
	if (options.notify)
		options.notify(options.context, number,
			       event == KW_BDEV_RESIZED ? KW_SCSI_LUN_RESIZED
							: KW_SCSI_LUN_REMOVED);
}

static int choose_number(const struct kw_scsi_device *device, uint32_t wanted, struct kw_error *err)
{
	uint32_t max_luns = device->options.max_luns;

	if (wanted == KW_SCSI_NO_LUN) {
		for (uint32_t number = 0; number < max_luns; number++) {
			if (!device->luns[number])
				return number;
		}
		return kw_fail(err, -ENOSPC, "%s is full: it has %u LUNs", device->name, max_luns);
	}
	if (wanted >= max_luns)
		return kw_fail(err, -EINVAL, "LUN %u is above the highest of %s, which is %u",
			       wanted, device->name, max_luns - 1);
	if (device->luns[wanted])
		return kw_fail(err, -EEXIST, "LUN %u is in use in %s", wanted, device->name);
	return wanted;
}

int kw_scsi_lun_add(struct kw_scsi_device *device, uint32_t lun, const char *bdev_name,
		    struct kw_error *err)
{
	static uint64_t last_serial;
	int number = choose_number(device, lun, err);

	if (number < 0)
		return -1;
	const char *shared_claim = device->options.shared_claim;
	struct kw_scsi_lun *added = malloc(sizeof(*added));
	const struct kw_bdev_user user = {
		.claimed_by = shared_claim ? shared_claim : device->name,
		.claim_group = shared_claim,
		.notify = on_bdev_event,
		.context = added,
	};

	if (!added)
		return kw_fail(err, -ENOMEM, "no memory for a LUN");
	*added = (struct kw_scsi_lun){
		.device = device,
		.number = number,
		.serial = ++last_serial,
		.handle = kw_bdev_open(bdev_name, &user, err),
		.references = 1,
	};
	if (!added->handle) {
		free(added);
		return -1;
	}
	if (kw_scsi_unit_join(added, err) < 0) {
		kw_bdev_close(added->handle);
		free(added);
		return -1;
	}
	device->references++;
	if (!kw_scsi_lun_open_paths(added, err)) {
		/* It never had I/O, so the bdev is free for the next attempt at once. */
		kw_bdev_disown(added->handle);
		drain_lun(added);
		return -1;
	}
	device->luns[number] = added;
	return number;
}

/* Devices */

struct kw_scsi_device *kw_scsi_device_create(const struct kw_scsi_device_options *options,
					     struct kw_error *err)
{
	assert(options->max_luns >= 1 && options->max_luns <= KW_SCSI_MAX_LUNS);
	assert(options->max_transfer_bytes >= KW_SCSI_WORKSPACE_SIZE);
	struct kw_scsi_device *device =
		calloc(1, sizeof(*device) + options->max_luns * sizeof(struct kw_scsi_lun *));

	kw_error_set(err, -ENOMEM, "no memory for a SCSI device");
	if (!device || kw_scsi_copy_name(device->name, options->name, err) < 0) {
		free(device);
		return NULL;
	}
	device->options = *options;
	device->options.name = device->name;
	device->references = 1;
	kw_scsi_device_list(device);
	return device;
}

void kw_scsi_device_destroy(struct kw_scsi_device *device)
{
	kw_scsi_device_unlist(device);
	for (uint32_t lun = 0; lun < device->options.max_luns; lun++) {
		if (device->luns[lun])
			kw_scsi_lun_remove(device, lun);
	}
	kw_scsi_device_release(device);
}

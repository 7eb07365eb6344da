/* Keeping the calls that used a disk which has vanished. */
#include "config/kept_list.h"

#include <errno.h>
#include <fnmatch.h>

static bool is_enabled;
static _Thread_local unsigned int loss_depth;
static _Thread_local struct kw_error loss;

void kw_kept_calls_enable(bool enabled)
{
	is_enabled = enabled;
}

bool kw_record_is_lasting(void)
{
	return is_enabled;
}

/* A bdev that goes during a client's call was meant to, unless that only looked at the device. */
static bool is_losing(void)
{
	static const char looking[] = "@(bdev_nvme_@(attach|reset)_controller|state_*)";
	const char *client_method = kw_kept_client_method();

	return is_enabled && loss_depth > 0 &&
	       (!client_method || fnmatch(looking, client_method, FNM_EXTMATCH) == 0);
}

void kw_record_begin_removal(const char *bdev_name)
{
	if (loss_depth++ == 0)
		kw_error_set(&loss, -ENODEV, "bdev '%s' has vanished", bdev_name);
}

void kw_record_end_removal(void)
{
	loss_depth--;
}

void kw_record_keep_if_lost(const char *method, json_t *params)
{
	struct kw_error err;

	if (!is_losing())
		return;

	const struct kw_kept *kept = kw_kept_add(method, params, loss.message, &err);

	if (kept)
		kw_kept_report(kept);
	else
		kw_log(KW_LOG_ERROR, "%s", err.message);
}

void kw_kept_calls_rescue(struct kw_record *record)
{
	if (!record->is_only_wanted)
		kw_record_keep_if_lost(record->method, record->params);
}

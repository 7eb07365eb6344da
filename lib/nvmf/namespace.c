/* Namespaces: a claimed bdev, its identifiers, and a channel to it on every pinned reactor. */
#include "nvmf/access.h"
#include "nvmf/reservations.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uuid/uuid.h>

struct kw_namespace *kw_namespace_after(const struct kw_subsystem *subsystem, uint32_t nsid)
{
	while (nsid < subsystem->highest_nsid) {
		struct kw_namespace *ns = kw_namespace_find(subsystem, ++nsid);

		if (ns)
			return ns;
	}
	return NULL;
}

static json_t *hex_string(const uint8_t *bytes, size_t length)
{
	char text[33];

	for (size_t i = 0; i < length; i++)
		snprintf(text + 2 * i, 3, "%02X", bytes[i]);
	return json_string(text);
}

json_t *kw_namespace_describe(const struct kw_namespace *ns)
{
	const struct kw_namespace_ids *ids = &ns->ids;
	bool has_eui64 = !kw_is_all_zeros(ids->eui64, sizeof(ids->eui64));
	bool has_ana = ns->subsystem->options.ana_reporting;
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(ids->uuid, uuid);
	return json_pack("{sI ss so so* ss so* so* so*}", "nsid", (json_int_t)ns->nsid, "bdev_name",
			 ns->info->name, "nguid", hex_string(ids->nguid, sizeof(ids->nguid)),
			 "eui64", has_eui64 ? hex_string(ids->eui64, sizeof(ids->eui64)) : NULL,
			 "uuid", uuid, "anagrpid", has_ana ? json_integer(ns->ana_group) : NULL,
			 "no_auto_visible", ns->is_masked ? json_true() : NULL,
			 "local_reservations", ns->has_local_reservations ? json_true() : NULL);
}

json_t *kw_namespace_describe_for_record(const struct kw_namespace *ns)
{
	json_t *params = kw_reservations_describe(kw_namespace_describe(ns), ns);

	if (json_object_set_new(params, "bdev_name", kw_bdev_reference(ns->info)) == 0)
		return params;
	json_decref(params);
	return NULL;
}

/* Removing. The claim lasts until the I/O has drained, so no late write meets a new owner's. */

static void free_namespace(struct kw_namespace *ns)
{
	kw_reservations_detach(ns);
	kw_bdev_close(ns->handle);
	kw_subsystem_release(ns->subsystem);
	free(ns);
}

static void count_closed_channel(struct kw_task *task)
{
	struct kw_namespace *ns = KW_CONTAINER_OF(task, struct kw_namespace_channel, closed)->ns;

	if (--ns->open_channels > 0)
		return;
	ns->subsystem->draining--;
	kw_target.draining--;
	free_namespace(ns);
}

static void on_channel_closed(struct kw_task *task)
{
	task->run = count_closed_channel;
	kw_control_post(task);
}

static void close_channel(void *arg)
{
	struct kw_namespace_channel *slot = arg;

	slot->closed.run = on_channel_closed;
	kw_bdev_channel_close(slot->channel, &slot->closed);
}

/* Once a reactor has run our call, it no longer has the namespace from the table. */
static void close_namespace(struct kw_namespace *ns)
{
	ns->removed = true;
	if (ns->open_channels == 0) {
		free_namespace(ns);
		return;
	}
	ns->subsystem->draining++;
	kw_target.draining++;
	for (unsigned int i = 0; i < ns->open_channels; i++)
		kw_reactor_call(kw_reactor_at(i), close_channel, &ns->channels[i]);
}

void kw_namespace_remove(struct kw_namespace *ns)
{
	ns->subsystem->namespaces[ns->nsid - 1] = NULL;
	kw_record_drop(ns->record);
	ns->removed = true;
	kw_namespace_forget_viewers(ns);
	kw_access_update_namespace(ns);
	close_namespace(ns);
}

static void on_bdev_event(void *context, enum kw_bdev_event event)
{
	struct kw_namespace *ns = context;

	if (ns->removed)
		return;
	if (event == KW_BDEV_RESIZED) {
		kw_announce_namespace(ns->subsystem, ns->nsid);
		return;
	}
	kw_log(KW_LOG_NOTICE, "Removing namespace %u of %s, because its bdev %s is gone", ns->nsid,
	       ns->subsystem->options.nqn, ns->info->name);
	kw_namespace_remove(ns);
}

/* Adding */

static int choose_nsid(struct kw_namespace *ns, uint32_t wanted, struct kw_error *err)
{
	const struct kw_subsystem_options *options = &ns->subsystem->options;

	if (wanted > options->max_namespaces)
		return kw_fail(err, -EINVAL,
			       "nsid %u is above the max_namespaces of %s, which is %u", wanted,
			       options->nqn, options->max_namespaces);
	if (kw_namespace_find(ns->subsystem, wanted))
		return kw_fail(err, -EINVAL, "nsid %u is in use in %s; leave it out for a free one",
			       wanted, options->nqn);
	ns->nsid = wanted ? wanted : 1;
	while (kw_namespace_find(ns->subsystem, ns->nsid) ||
	       (!wanted && kw_kept_call_holds("namespace %u of %s", ns->nsid, options->nqn)))
		ns->nsid++;
	if (ns->nsid > options->max_namespaces)
		return kw_fail(err, -EINVAL, "%s is full: its max_namespaces is %u", options->nqn,
			       options->max_namespaces);
	return 0;
}

static int choose_access(struct kw_namespace *ns, const struct kw_namespace_access *access,
			 struct kw_error *err)
{
	bool has_ana = ns->subsystem->options.ana_reporting;

	ns->ana_group = access->ana_group ? access->ana_group : ns->nsid;
	ns->is_masked = access->is_masked;
	ns->has_local_reservations = access->has_local_reservations;
	ns->is_guarded = has_ana || ns->is_masked;
	if (has_ana && kw_ana_check_group(ns->subsystem, ns->ana_group, err) < 0)
		return -1;
	return kw_ana_check_room(ns->subsystem, NULL, 1, err);
}

/* The name of an identifier that the two have in common, or NULL. */
static const char *shared_identifier(const struct kw_namespace_ids *a,
				     const struct kw_namespace_ids *b)
{
	if (memcmp(a->uuid, b->uuid, sizeof(a->uuid)) == 0)
		return "uuid";
	if (memcmp(a->nguid, b->nguid, sizeof(a->nguid)) == 0)
		return "nguid";
	if (memcmp(a->eui64, b->eui64, sizeof(a->eui64)) == 0 &&
	    !kw_is_all_zeros(a->eui64, sizeof(a->eui64)))
		return "eui64";
	return NULL;
}

/* A host takes two namespaces with one identifier for two paths to one disk. */
static int choose_identifiers(struct kw_namespace *ns, struct kw_error *err)
{
	const struct kw_subsystem *subsystem;
	const struct kw_namespace *other;

	if (kw_is_all_zeros(ns->ids.uuid, sizeof(ns->ids.uuid)))
		memcpy(ns->ids.uuid, ns->info->uuid, sizeof(ns->ids.uuid));
	if (kw_is_all_zeros(ns->ids.nguid, sizeof(ns->ids.nguid)))
		memcpy(ns->ids.nguid, ns->info->uuid, sizeof(ns->ids.nguid));
	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		KW_FOREACH_NAMESPACE(other, subsystem) {
			const char *field = shared_identifier(&ns->ids, &other->ids);

			if (field)
				return kw_fail(err, -EINVAL,
					       "namespace %u of %s has the same %s; give another",
					       other->nsid, subsystem->options.nqn, field);
		}
	}
	return 0;
}

static int check_block_size(struct kw_namespace *ns, struct kw_error *err)
{
	uint32_t size = ns->info->block_size;

	if (!kw_is_power_of_two(size))
		return kw_fail(err, -EINVAL,
			       "bdev '%s' has blocks of %u bytes, and NVMe needs a power of two",
			       ns->info->name, size);
	ns->block_shift = __builtin_ctz(size);
	return 0;
}

struct opening {
	struct kw_namespace_channel *slot;
	struct kw_error *err;
};

static void open_channel(void *arg)
{
	const struct opening *opening = arg;

	opening->slot->channel = kw_bdev_channel_open(opening->slot->ns->handle, opening->err);
}

static int open_channels(struct kw_namespace *ns, struct kw_error *err)
{
	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		struct opening opening = {.slot = &ns->channels[i], .err = err};

		opening.slot->ns = ns;
		kw_reactor_call(kw_reactor_at(i), open_channel, &opening);
		if (!opening.slot->channel)
			return -1;
		ns->open_channels++;
	}
	return 0;
}

static int record(struct kw_namespace *ns, struct kw_error *err)
{
	json_t *params = json_pack("{ss so}", "nqn", ns->subsystem->options.nqn, "namespace",
				   kw_namespace_describe_for_record(ns));

	ns->record = kw_record_add(KW_RECORD_NVMF, "nvmf_subsystem_add_ns", params, err);
	return ns->record ? 0 : -1;
}

static struct kw_namespace *claim_bdev(struct kw_subsystem *subsystem, const char *name,
				       struct kw_error *err)
{
	static uint64_t last_serial;
	struct kw_namespace *ns =
		calloc(1, sizeof(*ns) + kw_reactor_count() * sizeof(ns->channels[0]));
	const struct kw_bdev_user user = {
		.claimed_by = subsystem->options.nqn,
		.notify = on_bdev_event,
		.context = ns,
	};

	if (!ns) {
		kw_error_set(err, -ENOMEM, "no memory for a namespace");
		return NULL;
	}
	ns->handle = kw_bdev_open(name, &user, err);
	if (!ns->handle) {
		free(ns);
		return NULL;
	}
	ns->serial = ++last_serial;
	ns->info = kw_bdev_handle_info(ns->handle);
	ns->subsystem = subsystem;
	kw_subsystem_hold(subsystem);
	return ns;
}

struct kw_namespace *kw_namespace_add(struct kw_subsystem *subsystem, const char *bdev_name,
				      uint32_t nsid, const struct kw_namespace_ids *ids,
				      const struct kw_namespace_access *access,
				      struct kw_error *err)
{
	if (kw_groups_start(err) < 0)
		return NULL;
	struct kw_namespace *ns = claim_bdev(subsystem, bdev_name, err);

	if (!ns)
		return NULL;
	ns->ids = *ids;
	if (choose_nsid(ns, nsid, err) < 0 || choose_access(ns, access, err) < 0 ||
	    check_block_size(ns, err) < 0 || choose_identifiers(ns, err) < 0 ||
	    kw_reservations_attach(access->reservations, ns, err) < 0 ||
	    open_channels(ns, err) < 0 || record(ns, err) < 0) {
		/* It never had I/O, so the bdev is free for the next attempt at once. */
		kw_bdev_disown(ns->handle);
		close_namespace(ns);
		return NULL;
	}
	subsystem->namespaces[ns->nsid - 1] = ns;
	if (ns->nsid > subsystem->highest_nsid)
		subsystem->highest_nsid = ns->nsid;
	kw_access_update_namespace(ns);
	return ns;
}

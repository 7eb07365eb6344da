/* Saves the record after each change, and before the client hears of it. */
#include "config/state.h"
#include "config/kept.h"
#include "config/load.h"
#include "config/store.h"
#include "handover/handover.h"
#include "reactor/reactor.h"

#include <stdlib.h>
#include <string.h>

#define PART_NAME "state"
/* The largest call that a small request rewrites is an iSCSI node with all its LUNs. */
#define ROOM_PER_CALL (256 * KW_KIB)
#define ROOM_PER_REMOVAL 32
#define ROOM_PER_KEPT_CALL (2 * KW_KIB)
/* A journal is folded into the file once it is larger than both the file and this. */
#define SMALL_JOURNAL_BYTES (256 * KW_KIB)

/* All guarded by the control lock, once clients are served. */
static struct kw_store store;
static bool is_open;
static bool is_saving;
static bool is_closed;
static size_t promised_bytes; /* To the changing calls that are running. */
static size_t fold_after_bytes;
static bool is_task_posted;

/* While the file's own calls are being made, the record holds only some of them. */
static bool can_save(void)
{
	return is_saving && !is_closed && (kw_rpc_in_startup() || kw_config_started());
}

static int rewrite(struct kw_error *err)
{
	json_t *edits = kw_edits_collect();
	char *text = edits ? kw_config_save_state(err) : NULL;
	int status = text ? kw_store_replace(&store, text, promised_bytes, err)
			  : kw_config_no_memory(err);

	if (status == 0) {
		kw_edits_settle();
		fold_after_bytes = KW_MAX(store.file_bytes, SMALL_JOURNAL_BYTES);
	}
	json_decref(edits);
	free(text);
	return status;
}

static void fold_if_large(void)
{
	struct kw_error err;

	if (store.journal_bytes <= fold_after_bytes || rewrite(&err) == 0)
		return;
	kw_log(KW_LOG_WARNING, "The state file's journal goes on growing: %s", err.message);
	fold_after_bytes = store.journal_bytes + SMALL_JOURNAL_BYTES;
}

static int save(struct kw_error *err)
{
	/* Again, since a call may wait for long, and some changes come from no call. */
	kw_store_check_journal(&store);
	if (store.journal_fd < 0)
		return rewrite(err);

	json_t *edits = kw_edits_collect();
	bool is_same = edits && json_array_size(edits) == 0;
	int status = is_same ? 0 : kw_store_append(&store, edits, err);

	json_decref(edits);
	if (status != 0)
		return rewrite(err);
	kw_edits_settle();
	fold_if_large();
	return 0;
}

static void report_unsaved(const struct kw_error *cause)
{
	kw_log(KW_LOG_ERROR, "Changes are refused until the state can be saved: %s",
	       cause->message);
}

static void save_or_warn(void)
{
	struct kw_error err;

	if (can_save() && save(&err) != 0)
		report_unsaved(&err);
}

/* Changes that no call made */

static void save_in_task(struct kw_task *task)
{
	is_task_posted = false;
	/* A call that is running saves them with its own, once those are whole. */
	if (promised_bytes == 0)
		save_or_warn();
}

static void on_record_change(void)
{
	static struct kw_task task = {.run = save_in_task};

	if (promised_bytes > 0 || is_task_posted || !can_save())
		return;
	is_task_posted = true;
	kw_control_post(&task);
}

/* Clients' calls */

static size_t room_for(json_t *params)
{
	return ROOM_PER_CALL + 2 * json_dumpb(params, NULL, 0, JSON_COMPACT) +
	       ROOM_PER_REMOVAL * kw_record_count() + ROOM_PER_KEPT_CALL * kw_kept_calls_count();
}

static int prepare(size_t room, struct kw_error *err)
{
	if (!can_save())
		return kw_fail(err, -EAGAIN, "the target is still starting, or is stopping");
	kw_store_check_journal(&store);
	if (store.journal_fd < 0 && rewrite(err) != 0)
		return -1;
	return kw_store_reserve(&store, promised_bytes + room, err);
}

/* A call that failed is saved too: one that timed out has usually had its effect. */
static json_t *conclude(json_t *result, struct kw_error *err)
{
	struct kw_error cause = {-ECANCELED, "the target is stopping"};

	if (can_save() && save(&cause) == 0)
		return result;
	kw_log(KW_LOG_ERROR, "The state could not be saved: %s", cause.message);
	if (!result)
		return NULL;
	json_decref(result);
	return kw_rpc_fail(err, -EIO,
			   "%s: the change is in effect, but is not saved, so a restart may undo "
			   "it: %s",
			   kw_strerror(EIO), cause.message);
}

/* Also without a state file, so that any test of a method finds a wrong is_read_only. */
static json_t *call_and_check(const struct kw_rpc_method *method, json_t *params,
			      struct kw_error *err)
{
	bool had_started = kw_config_started();
	uint64_t changes = kw_record_own_changes();
	json_t *result = kw_rpc_call_locked(method->name, params, err);

	if (method->is_read_only && had_started && changes != kw_record_own_changes())
		kw_log(KW_LOG_ERROR, "%s is marked read-only, but has changed the configuration",
		       method->name);
	return result;
}

static json_t *call_and_save(const struct kw_rpc_method *method, json_t *params,
			     struct kw_error *err)
{
	if (method->is_read_only) {
		bool had_started = kw_config_started();
		json_t *result = call_and_check(method, params, err);

		if (!had_started && kw_config_started())
			save_or_warn();
		return result;
	}

	size_t room = room_for(params);

	if (prepare(room, err) != 0) {
		kw_error_prefix(err, "%s: nothing was changed, because it could not be saved",
				kw_strerror(err->code));
		return NULL;
	}
	promised_bytes += room;

	json_t *result = kw_kept_calls_guard(method, params, err);

	promised_bytes -= room;
	return conclude(result, err);
}

/* Starting and stopping */

static const char *offered_text(const char *member)
{
	return json_string_value(json_object_get(kw_handover_offered(PART_NAME), member));
}

/* The path as JSON can carry it. A successor's claim of the lock compares the exact bytes. */
static json_t *path_to_show(void)
{
	struct kw_error path;

	kw_error_set(&path, 0, "%s", store.path);
	return kw_json_message(&path);
}

static int check_successor(struct kw_error *err)
{
	const char *offered = offered_text("path");
	json_t *ours = path_to_show();
	bool is_same = is_open && offered && ours && strcmp(offered, json_string_value(ours)) == 0;

	json_decref(ours);
	if (offered && !is_same)
		return kw_fail(err, -EINVAL,
			       "the running target keeps its state in %s; give that with --state",
			       offered);
	if (!offered && is_open && kw_store_exists(&store))
		return kw_fail(err, -EEXIST,
			       "--state: %s exists, and is not the running target's; move it away, "
			       "or give another file",
			       store.path);
	return 0;
}

int kw_state_open(const char *path, struct kw_error *err)
{
	if (path && kw_store_open(&store, path, err) != 0) {
		kw_error_prefix(err, "--state");
		return -1;
	}
	kw_control_lock();
	is_open = path != NULL;
	kw_kept_calls_enable(is_open);
	kw_rpc_set_client_caller(call_and_check);
	kw_control_unlock();
	return kw_handover_is_inheriting() ? check_successor(err) : 0;
}

static int begin_saving(struct kw_error *err)
{
	int status = 0;

	kw_control_lock();
	is_saving = true;
	kw_record_watch(on_record_change);
	kw_rpc_set_client_caller(call_and_save);
	/* A full disk is no reason to withhold the disks of a file that is there. */
	if (can_save() && !kw_store_exists(&store))
		status = rewrite(err);
	else if (!kw_rpc_in_startup())
		save_or_warn();
	if (kw_kept_calls_count() > 0)
		kw_log(KW_LOG_WARNING, "Kept calls: %zu; state_get_kept_calls lists them",
		       kw_kept_calls_count());
	kw_control_unlock();
	return status;
}

int kw_state_load(const char *seed_path, const struct kw_config_options *options,
		  struct kw_error *err)
{
	if (!is_open)
		return kw_config_load(seed_path, options, err);

	bool exists = kw_store_exists(&store);
	json_t *calls = kw_store_read(&store, err);
	int status = -1;

	if (calls && exists && seed_path)
		kw_log(KW_LOG_NOTICE, "Ignoring %s, because the state file %s exists", seed_path,
		       store.path);
	if (calls)
		status = exists ? kw_config_restore(store.path, calls, options, err)
				: kw_config_load(seed_path, options, err);
	json_decref(calls);
	return status == 0 ? begin_saving(err) : -1;
}

void kw_state_close(void)
{
	struct kw_error err;

	if (can_save() && (kw_config_started() || store.journal_fd >= 0)) {
		if (rewrite(&err) == 0)
			kw_store_remove_journal(&store);
		else
			kw_log(KW_LOG_WARNING, "The state file's journal stays: %s", err.message);
	}
	is_closed = true;
	kw_kept_calls_enable(false);
}

/* Live upgrade */

/* The calls go as text, because they may have numbers that only our own reader takes. */
static json_t *offer(struct kw_error *err)
{
	if (!is_open)
		return json_null();

	json_t *list = kw_kept_calls_list(err);
	char *text = list ? kw_json_dump(list, JSON_COMPACT) : NULL;
	json_t *content = json_pack("{so ss}", "path", path_to_show(), "kept_calls", text);

	json_decref(list);
	free(text);
	return content;
}

static void let_go(pid_t successor)
{
	is_closed = true;
}

static struct kw_handover_part state_part = {
	.name = PART_NAME,
	.rank = KW_RANK_LISTENERS, /* So that it lets go before anything is taken down. */
	.offer = offer,
	.let_go = let_go,
};

KW_HANDOVER_REGISTER(state_part)

int kw_state_inherit(struct kw_error *err)
{
	const char *text = offered_text("kept_calls");
	json_error_t error;

	if (!text)
		return 0;

	json_t *list = kw_json_parse(text, strlen(text), 0, &error);

	if (!list)
		return kw_fail(err, -EPROTO, "the kept calls are malformed: %s", error.text);
	kw_control_lock();

	int status = kw_kept_calls_adopt(list, err);

	kw_control_unlock();
	json_decref(list);
	return status;
}

void kw_state_take_up(void)
{
	struct kw_error err;

	/* The hosts are ours now, so we go on. The next change tries again. */
	if (is_open && begin_saving(&err) != 0)
		report_unsaved(&err);
}

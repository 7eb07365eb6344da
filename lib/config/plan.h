/* From a configuration's text to checked calls, for this folder alone. None of it makes a call. */
#pragma once

#include "config/source.h"

struct kw_config_plan {
	char *path;
	struct kw_config_options options;
	json_t *startup_calls;
	json_t *runtime_calls;
	bool restores; /* The calls are those of a state file. */
};

static inline const char *kw_call_text(json_t *call, const char *member)
{
	return json_string_value(json_object_get(call, member));
}

/* Tells the format from the content. */
int kw_config_translate(const struct kw_source *source, json_t *calls, struct kw_error *err);
/* Without the control lock. Set `options` and `restores` first. Free it even if this fails. */
int kw_config_plan_make(struct kw_config_plan *plan, const char *path, json_t *calls,
			struct kw_error *err);
void kw_config_plan_free(struct kw_config_plan *plan);
/* Puts the call's place in front of the error. Gives 0 if loading should carry on. */
int kw_config_report(const struct kw_config_plan *plan, json_t *call, struct kw_error *err);

/* Gives `wait_for` to the attaches that share a name. Needs no lock. */
int kw_config_mark_paths(json_t *calls, struct kw_error *err);

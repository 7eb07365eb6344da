/* The hosts that are shown a namespace which was added with no_auto_visible. */
#include "nvmf/access.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct kw_viewer *find_viewer(const struct kw_namespace *ns, const char *hostnqn)
{
	struct kw_viewer *viewer;

	LIST_FOREACH(viewer, &ns->viewers, link) {
		if (strcmp(viewer->nqn, hostnqn) == 0)
			break;
	}
	return viewer;
}

bool kw_namespace_is_shown(const struct kw_namespace *ns, const char *hostnqn)
{
	return !ns->is_masked || find_viewer(ns, hostnqn);
}

int kw_namespace_show(struct kw_namespace *ns, const char *hostnqn, struct kw_error *err)
{
	if (find_viewer(ns, hostnqn))
		return 0;
	if (ns->viewer_count >= KW_MAX_HOSTS)
		return kw_fail(err, KW_RPC_INTERNAL_ERROR,
			       "namespace %u has %d hosts already, which is the most; remove one",
			       ns->nsid, KW_MAX_HOSTS);
	struct kw_viewer *viewer = calloc(1, sizeof(*viewer));

	if (!viewer)
		return kw_fail(err, -ENOMEM, "no memory for host %s", hostnqn);
	json_t *params = json_pack("{ss sI ss}", "nqn", ns->subsystem->options.nqn, "nsid",
				   (json_int_t)ns->nsid, "host", hostnqn);

	viewer->record = kw_record_add(KW_RECORD_NVMF, "nvmf_ns_add_host",
				       kw_note_free_form(params, hostnqn), err);
	if (!viewer->record) {
		free(viewer);
		return -1;
	}
	snprintf(viewer->nqn, sizeof(viewer->nqn), "%s", hostnqn);
	LIST_INSERT_HEAD(&ns->viewers, viewer, link);
	ns->viewer_count++;
	kw_access_update_namespace(ns);
	return 0;
}

static void drop_viewer(struct kw_namespace *ns, struct kw_viewer *viewer)
{
	ns->viewer_count--;
	LIST_REMOVE(viewer, link);
	kw_record_drop(viewer->record);
	free(viewer);
}

void kw_namespace_hide(struct kw_namespace *ns, const char *hostnqn)
{
	struct kw_viewer *viewer = find_viewer(ns, hostnqn);

	if (!viewer)
		return;
	drop_viewer(ns, viewer);
	kw_access_update_namespace(ns);
}

void kw_namespace_forget_viewers(struct kw_namespace *ns)
{
	struct kw_viewer *viewer;
	struct kw_viewer *next;

	LIST_FOREACH_SAFE(viewer, &ns->viewers, link, next)
		drop_viewer(ns, viewer);
}

/* Connections to Ceph, and the list of those that have a name. */
#include "rbd.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static TAILQ_HEAD(, cluster) registered = TAILQ_HEAD_INITIALIZER(registered);

static struct cluster *cluster_of(struct job *job)
{
	return CONTAINER_OF(job, struct cluster, job);
}

static const char *param(const struct cluster *cluster, const char *name)
{
	return json_string_value(json_object_get(cluster->params, name));
}

/* Connecting and disconnecting */

/* As in SPDK, a bdev's own options replace the default file, and a named cluster's add to it. */
static int read_file(const struct cluster *cluster, struct keelway_error *err)
{
	const char *path = param(cluster, "config_file");
	bool is_named = param(cluster, "cluster_name") != NULL;

	if (!is_named && json_object_size(json_object_get(cluster->params, "config_param")) > 0)
		return 0;

	int result = rados_conf_read_file(cluster->rados, path);

	if (result < 0 && path)
		return keelway_fail(err, result, "cannot read config_file '%.300s': %s", path,
				    strerror(-result));
	if (result < 0 && !is_named)
		return keelway_fail(err, result,
				    "cannot read Ceph's default configuration file: %s; give "
				    "cluster_name or config",
				    strerror(-result));
	return 0;
}

static int connect_to_ceph(struct job *job, struct keelway_error *err)
{
	struct cluster *cluster = cluster_of(job);
	const char *key_file = param(cluster, "key_file");
	int result = rados_create(&cluster->rados, param(cluster, "user_id"));

	if (result < 0)
		return keelway_fail(err, result, "cannot make a Ceph client: %s",
				    strerror(-result));
	if (read_file(cluster, err) < 0 ||
	    settings_apply(cluster->rados, json_object_get(cluster->params, "config_param"), err) <
		    0)
		return -1;
	result = key_file ? rados_conf_set(cluster->rados, "keyring", key_file) : 0;
	if (result == 0)
		result = rados_connect(cluster->rados);
	/* Ceph passes over a keyring that it cannot read. It also takes lists and variables. */
	if (result < 0 && key_file && !strpbrk(key_file, ",;$") && access(key_file, R_OK) < 0)
		return keelway_fail(err, result, "cannot read key_file '%.300s': %s", key_file,
				    strerror(errno));
	if (result < 0)
		return keelway_fail(err, result, "cannot connect to Ceph: %s; check %s",
				    strerror(-result),
				    result == -ETIMEDOUT ? "mon_host and the monitors"
							 : "mon_host, user_id and the key");
	return 0;
}

static int disconnect(struct job *job, struct keelway_error *err)
{
	if (cluster_of(job)->rados)
		rados_shutdown(cluster_of(job)->rados);
	return 0;
}

static void free_cluster(struct job *job)
{
	json_decref(cluster_of(job)->params);
	free(cluster_of(job));
}

void cluster_release(struct cluster *cluster)
{
	if (--cluster->references > 0)
		return;
	cluster->job.core_mask = NULL;
	job_start(&cluster->job, disconnect, free_cluster);
}

static void after_connecting(struct job *job)
{
	if (!job_has_served_caller(job))
		cluster_release(cluster_of(job));
}

/* Steals `params`, of which nothing may be shared: a job reads them. */
static struct cluster *cluster_connect(json_t *params, struct keelway_error *err)
{
	struct cluster *cluster = params ? calloc(1, sizeof(*cluster)) : NULL;

	if (!cluster) {
		json_decref(params);
		return FAIL_NULL(err, -ENOMEM, "no memory for a connection to Ceph");
	}
	cluster->params = params;
	cluster->references = 1;
	cluster->job.core_mask = param(cluster, "core_mask");
	job_start(&cluster->job, connect_to_ceph, after_connecting);
	return job_wait(&cluster->job, err) == 0 ? cluster : NULL;
}

/* Named clusters */

static struct cluster *find(const char *name, struct keelway_error *err)
{
	struct cluster *cluster;

	TAILQ_FOREACH(cluster, &registered, link) {
		if (strcmp(param(cluster, "cluster_name"), name) == 0)
			return cluster;
	}
	return FAIL_NULL(err, -ENOENT,
			 "no cluster '%.300s' is registered; see bdev_rbd_register_cluster", name);
}

static bool is_name_free(const char *name, struct keelway_error *err)
{
	if (!find(name, err))
		return true;
	keelway_fail(err, -EEXIST, "cluster '%.300s' is registered already", name);
	return false;
}

json_t *cluster_register(const struct keelway_call *call, struct keelway_error *err)
{
	const char *name = keelway_arg_string(call, "name");

	if (!is_name_free(name, err))
		return NULL;

	json_t *params = json_pack("{ss ss* so* ss* ss* ss*}", "cluster_name", name, "user_id",
				   keelway_arg_string(call, "user_id"), "config_param",
				   json_deep_copy(keelway_arg_json(call, "config_param")),
				   "config_file", keelway_arg_string(call, "config_file"),
				   "key_file", keelway_arg_string(call, "key_file"), "core_mask",
				   keelway_arg_string(call, "core_mask"));
	struct cluster *cluster = cluster_connect(params, err);

	if (!cluster)
		return NULL;
	/* Another call may have taken the name meanwhile. */
	if (is_name_free(name, err))
		cluster->record = keelway_record_call(call, err);
	if (!cluster->record) {
		cluster_release(cluster);
		return NULL;
	}
	TAILQ_INSERT_TAIL(&registered, cluster, link);
	return json_string(name);
}

static void forget(struct cluster *cluster)
{
	TAILQ_REMOVE(&registered, cluster, link);
	cluster_release(cluster);
}

json_t *cluster_unregister(const struct keelway_call *call, struct keelway_error *err)
{
	const char *name = keelway_arg_string(call, "name");
	struct cluster *cluster = find(name, err);

	if (!cluster)
		return NULL;
	if (cluster->bdev_count > 0)
		return FAIL_NULL(err, -EBUSY, "cluster '%.300s' has bdevs; delete them first",
				 name);
	keelway_record_drop(cluster->record);
	forget(cluster);
	return json_true();
}

void clusters_stop(void)
{
	while (!TAILQ_EMPTY(&registered))
		forget(TAILQ_FIRST(&registered));
}

struct cluster *cluster_for_bdev(const struct keelway_call *call, struct keelway_error *err)
{
	const char *name = keelway_arg_string(call, "cluster_name");

	if (!name)
		return cluster_connect(
			json_pack("{ss* so*}", "user_id", keelway_arg_string(call, "user_id"),
				  "config_param", json_deep_copy(keelway_arg_json(call, "config"))),
			err);

	struct cluster *cluster = find(name, err);

	if (cluster)
		cluster->references++;
	return cluster;
}

/* Listings */

static json_t *describe(const struct cluster *cluster, const char *options_name)
{
	json_t *description = json_deep_copy(cluster->params);
	json_t *options =
		settings_without_secrets(json_object_get(cluster->params, "config_param"));

	json_object_del(description, "config_param");
	if (options)
		json_object_set_new(description, options_name, options);
	return description;
}

void cluster_describe(const struct cluster *cluster, json_t *description)
{
	const char *options_name = param(cluster, "cluster_name") ? "config_param" : "config";

	json_object_update_new(description, describe(cluster, options_name));
}

json_t *cluster_list(const struct keelway_call *call, struct keelway_error *err)
{
	const char *name = keelway_arg_string(call, "name");
	const struct cluster *cluster;

	if (name) {
		cluster = find(name, err);
		return cluster ? describe(cluster, "config_param") : NULL;
	}
	/* SPDK's clients expect this rather than an empty list. */
	if (TAILQ_EMPTY(&registered))
		return FAIL_NULL(err, -ENOENT, "no cluster is registered");

	json_t *list = json_array();

	TAILQ_FOREACH(cluster, &registered, link)
		json_array_append_new(list, describe(cluster, "config_param"));
	return list;
}

/* The list of controllers, and their names and cores. */
#include "handover/handover.h"
#include "vhost/core.h"
#include "vhost/vhost.h"

#include <errno.h>
#include <linux/virtio_config.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define DEFAULT_IOPS_THRESHOLD 60000
#define MAX_PATH_LENGTH (sizeof(((struct sockaddr_un *)NULL)->sun_path) - 1)
/* At shutdown, requests get this long to be answered. Later ones are left to the next process. */
#define ANSWER_TIMEOUT_MS 1000

const char kw_vhost_claimant[] = "vhost";

static TAILQ_HEAD(, kw_vhost_controller) controllers = TAILQ_HEAD_INITIALIZER(controllers);
static const char *directory;

void kw_vhost_set_directory(const char *path)
{
	directory = path;
}

const char *kw_vhost_directory(void)
{
	return directory && *directory ? directory : ".";
}

uint64_t kw_vhost_features(const struct kw_vhost_controller *controller)
{
	return controller->features | KW_VHOST_F_PROTOCOL_FEATURES | 1ULL << VIRTIO_F_VERSION_1 |
	       1ULL << VIRTIO_F_ANY_LAYOUT | 1ULL << VIRTIO_RING_F_INDIRECT_DESC |
	       1ULL << VIRTIO_RING_F_EVENT_IDX;
}

uint64_t kw_vhost_protocol_features(const struct kw_vhost_controller *controller)
{
	uint64_t for_config = KW_VHOST_PROTOCOL_CONFIG | KW_VHOST_PROTOCOL_BACKEND_REQ;

	return KW_VHOST_PROTOCOL_MQ | KW_VHOST_PROTOCOL_REPLY_ACK | KW_VHOST_PROTOCOL_INFLIGHT |
	       (controller->ops->read_config ? for_config : 0);
}

struct kw_vhost_controller *kw_vhost_controller_next(const struct kw_vhost_controller *controller)
{
	return controller ? TAILQ_NEXT(controller, link) : TAILQ_FIRST(&controllers);
}

struct kw_vhost_controller *kw_vhost_controller_find(const char *name,
						     const struct kw_vhost_device_ops *ops,
						     struct kw_error *err)
{
	struct kw_vhost_controller *controller;

	TAILQ_FOREACH(controller, &controllers, link) {
		if (strcmp(controller->name, name) != 0 && strcmp(controller->path, name) != 0)
			continue;
		if (!ops || controller->ops == ops)
			return controller;
		kw_error_set(err, -ENODEV, "controller '%s' is another type of device", name);
		return NULL;
	}
	kw_error_set(err, -ENODEV, "there is no controller '%s'; vhost_get_controllers lists them",
		     name);
	return NULL;
}

json_t *kw_vhost_rpc_failure(struct kw_error *err)
{
	if (err->code > KW_RPC_INVALID_REQUEST)
		kw_error_prefix(err, "%s", kw_strerror(err->code));
	err->code = KW_RPC_INVALID_PARAMS;
	return NULL;
}

static int choose_cpus(const char *mask, cpu_set_t *cpus, struct kw_error *err)
{
	cpu_set_t ours;
	cpu_set_t both;

	CPU_ZERO(&ours);
	for (unsigned int i = 0; i < kw_reactor_count(); i++)
		CPU_SET(kw_reactor_describe(kw_reactor_at(i)).cpu, &ours);
	*cpus = ours;
	if (mask && kw_cpuset_parse(mask, cpus, err) < 0) {
		kw_error_prefix(err, "cpumask");
		return -1;
	}
	CPU_AND(&both, cpus, &ours);
	if (CPU_COUNT(cpus) > 0 && CPU_EQUAL(&both, cpus))
		return 0;

	char text[CPU_SETSIZE / 4 + 1];

	kw_cpuset_format(&ours, text, sizeof(text));
	return kw_fail(err, -EINVAL, "cpumask must be a part of this process's cores, 0x%s", text);
}

static int choose_path(struct kw_vhost_controller *controller, const char *name,
		       struct kw_error *err)
{
	char working_directory[MAX_PATH_LENGTH];
	char path[MAX_PATH_LENGTH + 1];

	if (!*name || strchr(name, '/') || strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
		return kw_fail(err, -EINVAL,
			       "ctrlr '%s' is not a file's name; -S chooses the directory", name);
	if (kw_vhost_controller_find(name, NULL, err))
		return kw_fail(err, -EEXIST, "there is a controller '%s' already", name);

	const char *place = directory && *directory
				    ? directory
				    : getcwd(working_directory, sizeof(working_directory));

	if (!place ||
	    snprintf(path, sizeof(path), "%s%s%s", place,
		     place[strlen(place) - 1] == '/' ? "" : "/", name) >= (int)sizeof(path))
		return kw_fail(err, -ENAMETOOLONG,
			       "a socket's path has at most %zu bytes; shorten ctrlr, or the "
			       "directory given to -S",
			       MAX_PATH_LENGTH);
	controller->path = strdup(path);
	if (!controller->path)
		return kw_fail(err, -ENOMEM, "no memory for a controller");
	controller->name = strrchr(controller->path, '/') + 1;
	return 0;
}

int kw_vhost_controller_listen(struct kw_vhost_controller *controller, struct kw_error *err)
{
	if (kw_handover_is_inheriting()) {
		controller->listens_at_take_up = true;
		return kw_vhost_try_listening(controller, err);
	}
	if (!controller->listener)
		controller->listener = kw_vhost_listen(controller, err);
	return controller->listener ? 0 : -1;
}

void kw_vhost_controller_forget(struct kw_vhost_controller *controller)
{
	kw_record_drop(controller->record);
	kw_record_drop(controller->coalescing_record);
	controller->record = NULL;
	controller->coalescing_record = NULL;
}

int kw_vhost_controller_add(struct kw_vhost_controller *controller, const struct kw_args *args,
			    enum kw_record_section section, bool listen, struct kw_error *err)
{
	if (kw_handover_is_inheriting() && kw_vhost_inherit(err) < 0)
		return -1;
	if (choose_cpus(kw_arg_string(args, "cpumask"), &controller->cpus, err) < 0 ||
	    choose_path(controller, kw_arg_string(args, "ctrlr"), err) < 0)
		return -1;
	TAILQ_INIT(&controller->sessions);
	controller->section = section;
	controller->iops_threshold = DEFAULT_IOPS_THRESHOLD;
	controller->record =
		kw_record_add(section, kw_args_method(args)->name, kw_args_copy(args), err);
	if (!controller->record || (listen && kw_vhost_controller_listen(controller, err) < 0)) {
		kw_vhost_controller_forget(controller);
		free(controller->path);
		return -1;
	}
	TAILQ_INSERT_TAIL(&controllers, controller, link);
	return 0;
}

void kw_vhost_controller_remove(struct kw_vhost_controller *controller)
{
	char *path = controller->path;

	TAILQ_REMOVE(&controllers, controller, link);
	kw_vhost_listener_close(controller->listener);
	kw_vhost_controller_forget(controller);
	controller->ops->destroy(controller);
	free(path);
}

/* Shutdown */

bool kw_vhost_for_all(bool (*test)(struct kw_vhost_connection *connection))
{
	struct kw_vhost_controller *controller;
	struct kw_vhost_session *session;
	bool result = true;

	TAILQ_FOREACH(controller, &controllers, link) {
		TAILQ_FOREACH(session, &controller->sessions, link)
			result &= test(session->connection);
	}
	return result;
}

static bool stop_queues(struct kw_vhost_connection *connection)
{
	for (int i = 0; i < KW_VHOST_MAX_QUEUES; i++)
		kw_vhost_ring_stop(&connection->rings[i]);
	return connection->queue_count == 0;
}

bool kw_vhost_hang_up(struct kw_vhost_connection *connection)
{
	if (connection->socket >= 0)
		shutdown(connection->socket, SHUT_RDWR);
	return false;
}

static bool all_queues_stopped(void *unused)
{
	return kw_vhost_for_all(stop_queues);
}

static bool all_sessions_gone(void *unused)
{
	return kw_vhost_for_all(kw_vhost_hang_up);
}

bool kw_vhost_shutdown(void)
{
	struct kw_vhost_controller *controller;
	struct kw_vhost_controller *next;

	TAILQ_FOREACH(controller, &controllers, link)
		controller->is_leaving = true;
	kw_control_wait(all_queues_stopped, NULL, ANSWER_TIMEOUT_MS);
	kw_control_wait(all_sessions_gone, NULL, KW_DRAIN_TIMEOUT_MS);
	TAILQ_FOREACH_SAFE(controller, &controllers, link, next) {
		if (TAILQ_EMPTY(&controller->sessions))
			kw_vhost_controller_remove(controller);
	}
	return TAILQ_EMPTY(&controllers);
}

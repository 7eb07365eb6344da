/* A controller as control code sees it: making one, asking things of it, and letting it go. */
#include "net/tls.h"
#include "nvme/host.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_QUEUE_SIZE 256
#define QUEUE_SIZE_MAX 1024
#define DEFAULT_KEEP_ALIVE_MS 10000
#define DEFAULT_CONNECT_TIMEOUT_MS 5000
#define DEFAULT_COMMAND_TIMEOUT_MS 30000

static_assert(QUEUE_SIZE_MAX < KW_NVME_SLOT_MASK, "command ID 0xffff is reserved");

static const struct kw_nvme_transport *const transports[] = {&kw_nvme_tcp, &kw_nvme_rdma,
							     &kw_nvme_pcie};

bool kw_nvme_is_drive(const struct kw_transport_id *id)
{
	return strcasecmp(id->trtype, kw_nvme_pcie.name) == 0;
}

static const struct kw_nvme_transport *find_transport(const char *name, struct kw_error *err)
{
	char names[64] = "";

	for (size_t i = 0; i < KW_COUNT_OF(transports); i++) {
		size_t used = strlen(names);

		if (strcasecmp(name, transports[i]->name) == 0)
			return transports[i];
		snprintf(names + used, sizeof(names) - used, "%s%s", i ? " or " : "",
			 transports[i]->name);
	}
	kw_error_set(err, -EINVAL, "trtype '%s' is not a transport that this host has; use %s",
		     name, names);
	return NULL;
}

static uint32_t or_default(uint32_t value, uint32_t fallback)
{
	return value ? value : fallback;
}

static void fill_in_defaults(struct kw_nvme_options *options)
{
	options->io_queues = KW_MIN(or_default(options->io_queues, UINT32_MAX), KW_NVME_QUEUES_MAX);
	options->queue_size =
		KW_MIN(or_default(options->queue_size, DEFAULT_QUEUE_SIZE), QUEUE_SIZE_MAX);
	options->keep_alive_ms = or_default(options->keep_alive_ms, DEFAULT_KEEP_ALIVE_MS);
	options->connect_timeout_ms =
		or_default(options->connect_timeout_ms, DEFAULT_CONNECT_TIMEOUT_MS);
	options->io_timeout_ms = or_default(options->io_timeout_ms, DEFAULT_COMMAND_TIMEOUT_MS);
	options->admin_timeout_ms = or_default(options->admin_timeout_ms, options->io_timeout_ms);
}

static int configure(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err)
{
	struct kw_transport_id *id = &ctrlr->options.id;

	fill_in_defaults(&ctrlr->options);
	ctrlr->transport = find_transport(id->trtype, err);
	if (!ctrlr->transport || ctrlr->transport->resolve(id, &ctrlr->route, err) < 0)
		return -1;
	if (ctrlr->options.psk && ctrlr->transport != &kw_nvme_tcp)
		return kw_fail(err, -EINVAL, "psk: %s has no TLS; only TCP has",
			       ctrlr->transport->name);
	if (ctrlr->options.psk && kw_tls_start(err) < 0)
		return -1;
	const struct kw_nvme_drive_ops *drive = ctrlr->transport->drive;

	if (!drive && kw_nvme_host_identity(id->hostnqn, ctrlr->host_id, err) < 0)
		return -1;
	if (kw_nvme_auth_prepare(ctrlr, &ctrlr->options.dhchap, err) < 0)
		return -1;
	snprintf(id->trtype, sizeof(id->trtype), "%s", ctrlr->transport->name);
	if (drive)
		snprintf(ctrlr->label, sizeof(ctrlr->label), "drive %s", id->traddr);
	else
		snprintf(ctrlr->label, sizeof(ctrlr->label), "%s at %s port %s", id->subnqn,
			 id->traddr, id->trsvcid);
	ctrlr->is_discovery = strcmp(id->subnqn, NVME_DISC_SUBSYS_NAME) == 0;
	ctrlr->info.id = *id;
	ctrlr->admin = kw_nvme_queue_create(ctrlr, true);
	if (!ctrlr->admin)
		return kw_fail(err, -ENOMEM, "no memory for an admin queue");
	return drive && !ctrlr->is_dormant ? drive->open(ctrlr, err) : 0;
}

void kw_nvme_hold(struct kw_nvme_ctrlr *ctrlr)
{
	atomic_fetch_add(&ctrlr->references, 1);
}

void kw_nvme_release(struct kw_nvme_ctrlr *ctrlr)
{
	if (atomic_fetch_sub(&ctrlr->references, 1) != 1)
		return;
	if (ctrlr->admin)
		kw_nvme_queue_destroy(ctrlr->admin);
	if (ctrlr->route.drive)
		ctrlr->transport->drive->free(ctrlr->route.drive);
	kw_key_release(ctrlr->options.psk);
	kw_dhchap_credentials_release(&ctrlr->options.dhchap);
	pthread_cond_destroy(&ctrlr->progress);
	pthread_mutex_destroy(&ctrlr->mutex);
	free(ctrlr->namespaces);
	free(ctrlr->ana.log);
	free(ctrlr);
}

void kw_nvme_send_mail(struct kw_nvme_ctrlr *ctrlr, enum kw_nvme_mail mail)
{
	if (ctrlr->mail == 0) {
		kw_nvme_hold(ctrlr);
		kw_post(kw_service_reactor(), &ctrlr->mail_task);
	}
	ctrlr->mail |= mail;
}

static void deliver_notice(struct kw_task *task)
{
	struct kw_nvme_ctrlr *ctrlr = KW_CONTAINER_OF(task, struct kw_nvme_ctrlr, notice);

	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->notice_posted = false;
	pthread_mutex_unlock(&ctrlr->mutex);
	if (!ctrlr->detaching)
		ctrlr->options.changed(ctrlr->options.context);
	kw_nvme_release(ctrlr);
}

void kw_nvme_announce(struct kw_nvme_ctrlr *ctrlr)
{
	pthread_cond_broadcast(&ctrlr->progress);
	if (!ctrlr->options.changed || ctrlr->notice_posted)
		return;
	ctrlr->notice_posted = true;
	kw_nvme_hold(ctrlr);
	kw_control_post(&ctrlr->notice);
}

struct kw_nvme_ctrlr *kw_nvme_start_attach(const struct kw_nvme_options *options,
					   struct kw_error *err)
{
	struct kw_nvme_ctrlr *ctrlr = calloc(1, sizeof(*ctrlr));

	if (!ctrlr) {
		kw_error_set(err, -ENOMEM, "no memory for a controller");
		return NULL;
	}
	ctrlr->options = *options;
	kw_key_hold(options->psk);
	kw_dhchap_credentials_copy(&ctrlr->options.dhchap, &options->dhchap);
	ctrlr->references = 1;
	ctrlr->is_dormant = options->starts_dormant;
	ctrlr->notice.run = deliver_notice;
	pthread_mutex_init(&ctrlr->mutex, NULL);
	pthread_cond_init(&ctrlr->progress, NULL);
	if (configure(ctrlr, err) < 0) {
		kw_nvme_release(ctrlr);
		return NULL;
	}
	kw_nvme_ctrlr_init(ctrlr);
	kw_nvme_reset(ctrlr);
	return ctrlr;
}

/* Every step of an attempt has a time-out, which bounds the wait. */
int kw_nvme_finish_attach(struct kw_nvme_ctrlr *ctrlr, struct kw_error *err)
{
	int result = 0;

	pthread_mutex_lock(&ctrlr->mutex);
	while (ctrlr->info.attempts == 0)
		pthread_cond_wait(&ctrlr->progress, &ctrlr->mutex);
	if (ctrlr->session.epoch == 0)
		result = kw_fail(err, -EIO, "cannot %s %s: %s",
				 ctrlr->route.drive ? "start" : "connect to", ctrlr->label,
				 ctrlr->info.failure);
	pthread_mutex_unlock(&ctrlr->mutex);
	return result;
}

struct kw_nvme_ctrlr *kw_nvme_attach(const struct kw_nvme_options *options, struct kw_error *err)
{
	struct kw_nvme_ctrlr *ctrlr = kw_nvme_start_attach(options, err);

	if (!ctrlr || kw_nvme_finish_attach(ctrlr, err) == 0)
		return ctrlr;
	kw_nvme_detach(ctrlr);
	return NULL;
}

void kw_nvme_start_detach(struct kw_nvme_ctrlr *ctrlr, struct kw_task *done)
{
	ctrlr->detaching = true;
	pthread_mutex_lock(&ctrlr->mutex);
	ctrlr->detached = done;
	kw_nvme_send_mail(ctrlr, KW_MAIL_DETACH);
	pthread_mutex_unlock(&ctrlr->mutex);
}

void kw_nvme_detach(struct kw_nvme_ctrlr *ctrlr)
{
	kw_control_lock();
	kw_nvme_start_detach(ctrlr, NULL);
	kw_control_unlock();
	pthread_mutex_lock(&ctrlr->mutex);
	while (!ctrlr->finished)
		pthread_cond_wait(&ctrlr->progress, &ctrlr->mutex);
	pthread_mutex_unlock(&ctrlr->mutex);
	kw_nvme_release(ctrlr);
}

void kw_nvme_reset(struct kw_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->mutex);
	if (!ctrlr->is_dormant)
		kw_nvme_send_mail(ctrlr, KW_MAIL_CONNECT);
	pthread_mutex_unlock(&ctrlr->mutex);
}

void kw_nvme_ask_for_reset(struct kw_nvme_ctrlr *ctrlr, uint32_t epoch, uint16_t qid,
			   const char *reason)
{
	pthread_mutex_lock(&ctrlr->mutex);
	if (epoch == ctrlr->epoch && epoch != ctrlr->failed_epoch) {
		ctrlr->failed_epoch = epoch;
		snprintf(ctrlr->failed_reason, sizeof(ctrlr->failed_reason), "I/O queue %u: %.200s",
			 qid, reason);
		kw_nvme_send_mail(ctrlr, KW_MAIL_QUEUE_FAILED);
	}
	pthread_mutex_unlock(&ctrlr->mutex);
}

kw_status kw_nvme_run_admin(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_cmd cmd, void *data,
			    uint32_t length)
{
	struct kw_nvme_errand errand = {
		.command = {.cmd = cmd, .data = {data, length}},
		.status = KW_STATUS_PENDING,
	};

	pthread_mutex_lock(&ctrlr->mutex);
	while (ctrlr->errand)
		pthread_cond_wait(&ctrlr->progress, &ctrlr->mutex);
	ctrlr->errand = &errand;
	kw_nvme_send_mail(ctrlr, KW_MAIL_ERRAND);
	while (errand.status == KW_STATUS_PENDING)
		pthread_cond_wait(&ctrlr->progress, &ctrlr->mutex);
	ctrlr->errand = NULL;
	pthread_cond_broadcast(&ctrlr->progress);
	pthread_mutex_unlock(&ctrlr->mutex);
	return errand.status;
}

int kw_nvme_read_health(struct kw_nvme_ctrlr *ctrlr, struct nvme_smart_log *log,
			struct kw_error *err)
{
	struct kw_nvme_cmd cmd = kw_nvme_get_log(NVME_LOG_LID_SMART, 0, sizeof(*log));

	cmd.nsid = NVME_NSID_ALL;
	kw_status status = kw_nvme_run_admin(ctrlr, cmd, log, sizeof(*log));

	if (status == KW_STATUS_PATH(NVME_SC_HOST_PATH_ERROR))
		return kw_fail(err, -ENXIO,
			       "%s does not answer; bdev_nvme_get_controllers shows its state",
			       ctrlr->label);
	if (status != NVME_SC_SUCCESS)
		return kw_fail(err, -EIO, "%s refused to give its SMART log: %s", ctrlr->label,
			       kw_status_name(status));
	return 0;
}

void kw_nvme_describe(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_ctrlr_info *info)
{
	pthread_mutex_lock(&ctrlr->mutex);
	*info = ctrlr->info;
	pthread_mutex_unlock(&ctrlr->mutex);
}

int kw_nvme_namespaces(struct kw_nvme_ctrlr *ctrlr, struct kw_nvme_ns **list, struct kw_error *err)
{
	pthread_mutex_lock(&ctrlr->mutex);
	uint32_t count = ctrlr->namespace_count;

	*list = calloc(count + 1, sizeof(**list));
	if (*list && count > 0)
		memcpy(*list, ctrlr->namespaces, count * sizeof(**list));
	pthread_mutex_unlock(&ctrlr->mutex);
	return *list ? (int)count : kw_fail(err, -ENOMEM, "no memory for a list of namespaces");
}

/*
 * Reservations on namespaces. Control code makes each change in a copy of the state, saves that if
 * it has to, and publishes it. Reactors see a state only while it restricts somebody.
 *
 * This is what the rest of the target uses. The files that it names are in reservations/.
 */
#pragma once

#include "nvmf/ctrlr.h"
#include "reservation/file.h"

/* A namespace's. It belongs to control code, and outlasts the namespace while it is being saved. */
struct kw_reservations {
	struct kw_namespace *ns;
	const struct kw_reservation *state;
	struct kw_reservation_file *file; /* Optional. */
	uint8_t disk_uuid[16];
	unsigned int references;
	bool is_saving;
	bool has_asked_for_file;
	TAILQ_HEAD(, kw_task) waiting; /* Requests, so the queues' depths bound it. */
};

/* state.c (control code) */

/* `path` may be NULL. Otherwise this lets go of the lock while it reads the file. */
struct kw_reservations *kw_reservations_open(const char *path, struct kw_error *err);
void kw_reservations_release(struct kw_reservations *reservations);
/* Before the namespace is published. Fails if the file is another disk's. */
int kw_reservations_attach(struct kw_reservations *reservations, struct kw_namespace *ns,
			   struct kw_error *err);
/* Once no reactor has the namespace. */
void kw_reservations_detach(struct kw_namespace *ns);
/* Adds the parameter that names the file to the object and returns it, or frees it. */
json_t *kw_reservations_describe(json_t *object, const struct kw_namespace *ns);
/* Takes a state from malloc(), and returns once every reactor obeys it. */
void kw_reservations_publish(struct kw_reservations *reservations, struct kw_reservation *state);
/* Identify's RESCAP. */
uint8_t kw_reservation_capabilities(const struct kw_nvmf_ctrlr *ctrlr,
				    const struct kw_namespace *ns);
/* On a reactor: whether the command conflicts with a published state. */
bool kw_reservation_bars(const struct kw_reservation *state, const struct kw_req *req);

/* commands.c */

kw_status kw_reservation_check_change(struct kw_req *req);
kw_status kw_reservation_execute_change(struct kw_req *req);
kw_status kw_reservation_check_report(struct kw_req *req);
kw_status kw_reservation_execute_report(struct kw_req *req);
kw_status kw_reservation_report(struct kw_req *req);

#define KW_RESERVATION_CHANGE_COMMAND                                               \
	{kw_reservation_check_change, kw_reservation_execute_change, kw_abort_wait, \
	 .optional = NVME_CTRL_ONCS_RESERVATIONS}
#define KW_RESERVATION_REPORT_COMMAND                                                       \
	{kw_reservation_check_report, kw_reservation_execute_report, kw_reservation_report, \
	 .optional = NVME_CTRL_ONCS_RESERVATIONS}

/* features.c */

/* The `execute` of Set Features, since changing persistence has to wait for the file. */
kw_status kw_reservation_route_feature(struct kw_req *req);
/* Control code, for the notification mask and persistence. */
kw_status kw_reservation_get_feature(struct kw_req *req, bool current);
kw_status kw_reservation_set_mask(const struct kw_req *req);

/* abort.c (control code) */

/* A `control`: succeeds once nothing marked is left on the request's namespace. */
kw_status kw_abort_wait(struct kw_req *req);

/* notices.c (control code) */

/* Returns the size of the log, or 0 if the controller has none. */
uint64_t kw_notices_log(const struct kw_nvmf_ctrlr *ctrlr, const struct kw_log_window *window);
/* The host has read the oldest. */
void kw_notices_drop_oldest(struct kw_nvmf_ctrlr *ctrlr);
/* Frees the masks too. */
void kw_notices_reset(struct kw_nvmf_ctrlr *ctrlr);

/* They would not stop a host that comes through another process. */
static inline bool kw_has_reservations(const struct kw_namespace *ns)
{
	return !ns->info->is_shared || ns->has_local_reservations;
}

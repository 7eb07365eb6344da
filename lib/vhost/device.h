/*
 * What a type of virtio device implements, and what the core does for it.
 *
 * A controller is a socket. A session is one front end's connection to it, and lives with all its
 * queues on one reactor. The core owns the protocol, guest memory, rings, interrupts and in-flight
 * tracking. A device type sees only requests whose buffers have been checked.
 */
#pragma once

#include "config/config.h"
#include "reactor/reactor.h"
#include "vhost/chain.h"

#define KW_VHOST_MAX_QUEUES 256
#define KW_VHOST_MAX_QUEUE_SIZE 1024
#define KW_VHOST_CONFIG_SIZE 256

struct kw_vhost_controller;
struct kw_vhost_session;
struct kw_vhost_queue;
struct kw_vhost_request;

struct kw_vhost_device_ops {
	/* Of the type's own structures, which begin with the core's. A session starts zeroed. */
	size_t session_size;
	size_t request_size;
	/* A bit for each of the first queues whose buffers wait for kw_vhost_take(): events. */
	uint32_t event_queues;

	/* Control code, which must not wait here */

	/* Optional: fills in the configuration space, which is KW_VHOST_CONFIG_SIZE zeros. */
	void (*read_config)(struct kw_vhost_controller *controller, void *space);
	/* `backend_specific` for vhost_get_controllers, as a new reference. */
	json_t *(*describe)(struct kw_vhost_controller *controller);
	/* It has no sessions and no socket. Drop the type's own records and bdevs, and free it. */
	void (*destroy)(struct kw_vhost_controller *controller);
	/* Optional, in place of `open_session`, for a type that opens in control code. */
	int (*prepare_session)(struct kw_vhost_session *session, struct kw_error *err);

	/* On the session's reactor, while control code waits: so these may read the controller. */

	/* A front end has connected. After a failure `close_session` is not called. */
	int (*open_session)(struct kw_vhost_session *session, struct kw_error *err);
	/*
	 * It has gone, and no more requests come. Close the channels, complete what is outstanding,
	 * and call kw_vhost_session_closed(), from here or later.
	 */
	void (*close_session)(struct kw_vhost_session *session);

	/* On the session's reactor */

	/* Ends with kw_vhost_complete() or kw_vhost_reject(), from here or later. */
	void (*submit)(struct kw_vhost_request *request);
	/* Optional: the request will be submitted next but one. A hint, which changes nothing. */
	void (*prefetch)(const struct kw_vhost_request *request);
	/* Optional: an event queue has started, or the guest has added buffers to it. */
	void (*event_buffers_added)(struct kw_vhost_session *session, uint32_t queue_index);
};

/* Control code's. A device type embeds it, and sets the first group of fields. */
struct kw_vhost_controller {
	const struct kw_vhost_device_ops *ops;
	uint64_t features; /* The type's own bits. The core adds those of rings and transport. */

	char *name;
	struct kw_record *record; /* The call that created it. */
	/* Each from before `open_session` until it has closed. See `is_closing`. */
	TAILQ_HEAD(, kw_vhost_session) sessions;

	/* The core's. */
	cpu_set_t cpus;
	char *path;
	struct kw_vhost_listener *listener; /* NULL until it listens. */
	enum kw_record_section section;
	struct kw_record *coalescing_record;
	uint32_t delay_base_us;
	uint32_t iops_threshold;
	unsigned int sessions_ever;
	bool is_leaving;
	bool is_held; /* For a live upgrade, as is the next. */
	bool listens_at_take_up;
	TAILQ_ENTRY(kw_vhost_controller) link;
};

/* Reach into one with kw_reactor_call(session->reactor, ...). */
struct kw_vhost_session {
	struct kw_vhost_controller *controller;
	struct kw_reactor *reactor;
	bool is_closing;   /* `close_session` has been called. Both sides may read it. */
	uint64_t features; /* The reactor's: the guest's choice when a queue last started. */
	/* The reactor's. Queues start one by one, and until this time more are expected. */
	uint64_t starting_until_ticks;
	TAILQ_ENTRY(kw_vhost_session) link;

	struct kw_vhost_connection *connection; /* The core's. */
};

/* What follows it in the type's structure is zero at first, and then as its last use left it. */
struct kw_vhost_request {
	struct kw_vhost_chain chain; /* The type may change it, and its segments. */
	struct kw_vhost_session *session;
	struct kw_vhost_queue *queue; /* Serves as the flow for rate limits. */
	uint16_t queue_index;

	/* The core's. */
	uint16_t head;
	struct kw_vhost_memory *memory;
	struct kw_vhost_request *next_free;
};

/* Control code */

/* As `claimed_by` and `claim_group`: guests may share a bdev, but nothing else may take it. */
extern const char kw_vhost_claimant[];

/* clang-format off */
#define KW_VHOST_NAME_PARAM \
	{"ctrlr", KW_PARAM_STRING, "#1", "The controller: its socket's name in the -S directory", \
	 .required = true}
#define KW_VHOST_CPUMASK_PARAM \
	{"cpumask", KW_PARAM_STRING, .help = "Cores that may serve it; all of -m if not given"}
/* clang-format on */

/*
 * For a handler with the two parameters above: checks them, lists the controller, records the call
 * in `section`, and listens if asked to. After a failure `destroy` is not called.
 *
 * The core's errors have errno codes. Pass a handler's failure through kw_vhost_rpc_failure().
 */
int kw_vhost_controller_add(struct kw_vhost_controller *controller, const struct kw_args *args,
			    enum kw_record_section section, bool listen, struct kw_error *err);
/* Does nothing if it listens already. In a live upgrade it listens after the predecessor. */
int kw_vhost_controller_listen(struct kw_vhost_controller *controller, struct kw_error *err);
/* Drops its calls from the saved configuration, because they could not be made again. */
void kw_vhost_controller_forget(struct kw_vhost_controller *controller);
/* By name or socket path. NULL, with -ENODEV, unless it has these `ops`; NULL `ops` match any. */
struct kw_vhost_controller *kw_vhost_controller_find(const char *name,
						     const struct kw_vhost_device_ops *ops,
						     struct kw_error *err);
/* Gives the error SPDK's form, which is "invalid parameters" with the errno's text. Is NULL. */
json_t *kw_vhost_rpc_failure(struct kw_error *err);
/* Tells the front ends to read the configuration space again. */
void kw_vhost_config_changed(struct kw_vhost_controller *controller);

/* On the session's reactor */

/*
 * Gives the request back, with the number of bytes written to its buffers. A queue stops only when
 * all its requests are back, and until then their memory stays mapped.
 */
void kw_vhost_complete(struct kw_vhost_request *request, uint32_t written);
/* For a request with no room for an answer: logs why, and halts its queue until a reset. */
void kw_vhost_reject(struct kw_vhost_request *request, const char *reason);
/* Ask when a request has waited. If true, zeros stand in for its data, and must not be written. */
bool kw_vhost_has_lost_data(const struct kw_vhost_request *request);
/* The next buffer of an event queue, to be completed at once. NULL if none, or it is stopped. */
struct kw_vhost_request *kw_vhost_take(struct kw_vhost_session *session, uint32_t queue_index);
/* Submits now what the guest has put in the queues from this one on, kicked or not. */
void kw_vhost_catch_up(struct kw_vhost_session *session, uint32_t first_queue);
/* The guest sees every answer given so far before any later one, whichever their queues. */
void kw_vhost_show_answers(struct kw_vhost_session *session);
/* Control code may call this too. */
void kw_vhost_session_closed(struct kw_vhost_session *session);

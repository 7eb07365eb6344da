/* What the files of the core share. */
#pragma once

#include "vhost/protocol.h"

/* What the front end has said about a queue. Control code's. */
struct kw_vhost_ring {
	struct kw_vhost_ring_addresses addresses;
	uint16_t size;
	uint16_t base;
	bool is_wanted; /* From its kick descriptor until it is asked for its base. */
	bool is_disabled;
	bool is_stopping;
	bool is_held; /* It is stopping for a live upgrade, and for no other reason. */
	int kick_fd;  /* These are -1 if there is none. */
	int call_fd;
	int error_fd;
	struct kw_vhost_queue *queue; /* While it runs or drains. */
};

/* The core's half of a session. */
struct kw_vhost_connection {
	struct kw_vhost_session *session;
	char name[160];

	/* The reactor's. Control code may read `memory`, which changes only while it waits. */
	struct kw_vhost_memory *memory;
	uint32_t old_memory_count;
	uint32_t delay_base_us;
	uint32_t iops_threshold;
	struct kw_vhost_queue *queues[KW_VHOST_MAX_QUEUES];

	/* Control code's */
	int library_id;
	unsigned int id;
	int socket;
	int notice_socket;
	bool config_is_stale; /* It has changed since the front end last read it. */
	uint64_t features;
	struct kw_vhost_mapping *inflight;
	uint16_t inflight_queue_count;
	uint16_t inflight_queue_size;
	struct kw_vhost_ring *awaited_ring; /* The front end waits to hear that it has stopped. */
	uint32_t queue_count;
	bool has_orphans; /* Those queues are draining, and their answers go to nobody. */
	bool device_has_closed;
	struct kw_task device_closed;
	struct kw_vhost_ring rings[KW_VHOST_MAX_QUEUES];
};

/* Control code, with the control lock */

/* controller.c */

struct kw_vhost_controller *kw_vhost_controller_next(const struct kw_vhost_controller *controller);
/* It must have no sessions. */
void kw_vhost_controller_remove(struct kw_vhost_controller *controller);
uint64_t kw_vhost_features(const struct kw_vhost_controller *controller);
uint64_t kw_vhost_protocol_features(const struct kw_vhost_controller *controller);
/* Where sockets are made. May be relative. */
const char *kw_vhost_directory(void);
/* True if `test` is, for every connection. All are visited either way. */
bool kw_vhost_for_all(bool (*test)(struct kw_vhost_connection *connection));
/* A `test` that is never true. */
bool kw_vhost_hang_up(struct kw_vhost_connection *connection);

/* handover.c */

/* In a successor, before each controller is made: follows the predecessor's offer, or refuses. */
int kw_vhost_inherit(struct kw_error *err);

/* library.c */

struct kw_vhost_listener *kw_vhost_listen(struct kw_vhost_controller *controller,
					  struct kw_error *err);
/* Finds what would keep a listener from being made, apart from a file that has its name. */
int kw_vhost_try_listening(const struct kw_vhost_controller *controller, struct kw_error *err);
/* Fails if a file that may not be replaced has taken its name. */
int kw_vhost_listener_check(const struct kw_vhost_listener *listener, struct kw_error *err);
/* Removes its name. */
void kw_vhost_listener_withdraw(const struct kw_vhost_listener *listener);
/* Takes NULL too. Its connections must have gone. */
void kw_vhost_listener_close(struct kw_vhost_listener *listener);

/* socket_file.c */

struct kw_vhost_socket_file {
	dev_t device;
	ino_t inode;
};

/* Fails unless the name is free, or that of a dead socket or of `own`. */
int kw_vhost_socket_check(const char *path, const struct kw_vhost_socket_file *own,
			  struct kw_error *err);
/* Gives the socket at `private_path` its real name, in place of nothing or of a dead socket. */
int kw_vhost_socket_publish(const char *private_path, const char *path,
			    struct kw_vhost_socket_file *file, struct kw_error *err);
/* Leaves the name alone if another file has it by now. */
void kw_vhost_socket_withdraw(const char *path, const struct kw_vhost_socket_file *file);

/* session.c */

/* Takes the socket, unless it fails. */
struct kw_vhost_connection *kw_vhost_connect(struct kw_vhost_controller *controller, int socket,
					     int library_id, struct kw_error *err);
/* The front end has gone. The rest goes when its I/O has drained. */
void kw_vhost_disconnect(struct kw_vhost_connection *connection);
/* Starts or stops the queue, as its settings ask. */
int kw_vhost_ring_update(struct kw_vhost_connection *connection, struct kw_vhost_ring *ring,
			 struct kw_error *err);
void kw_vhost_ring_stop(struct kw_vhost_ring *ring);
/* Its queues stop, and none starts until it is released. Its front ends notice only a pause. */
void kw_vhost_hold(struct kw_vhost_controller *controller);
void kw_vhost_release(struct kw_vhost_controller *controller);
/* Sends the reply to KW_VHOST_GET_VRING_BASE, now or when the queue has drained. */
void kw_vhost_ring_report_base(struct kw_vhost_connection *connection, struct kw_vhost_ring *ring);
/* The queue has drained, and is freed. */
void kw_vhost_ring_drained(struct kw_vhost_connection *connection, struct kw_vhost_ring *ring);
/* Stops every queue, leaves their requests unanswered, and forgets their settings. */
void kw_vhost_reset(struct kw_vhost_connection *connection);
void kw_vhost_apply_coalescing(struct kw_vhost_connection *connection);
void kw_vhost_reply(struct kw_vhost_connection *connection, uint32_t type, const void *payload,
		    uint32_t size, int fd);
/* Closes what was there, if anything. */
void kw_vhost_replace_fd(int *place, int fd);

/* messages.c */

enum kw_vhost_outcome kw_vhost_handle(struct kw_vhost_connection *connection,
				      struct kw_vhost_message *message);

/* queue_control.c. Each of these waits for the session's reactor, and never for I/O. */

struct kw_vhost_queue *kw_vhost_queue_start(struct kw_vhost_connection *connection,
					    struct kw_vhost_ring *ring, struct kw_error *err);
/*
 * It takes no more requests, and if `abandon` it never touches its rings again. Returns its place
 * in the available ring. May be repeated until kw_vhost_ring_drained().
 */
uint16_t kw_vhost_queue_stop(struct kw_vhost_queue *queue, bool abandon);
/* Undoes a stop. False if that is too late, and kw_vhost_ring_drained() is to come. */
bool kw_vhost_queue_carry_on(struct kw_vhost_queue *queue, const struct kw_vhost_ring *ring);
/* It lets go of its old call and error descriptors. */
void kw_vhost_queue_set_signals(struct kw_vhost_queue *queue, int call_fd, int error_fd);
/* Takes the table, even when it fails. */
int kw_vhost_set_memory(struct kw_vhost_connection *connection, struct kw_vhost_memory *memory,
			struct kw_error *err);
uint32_t kw_vhost_count_requests(struct kw_vhost_connection *connection);

/* signal.c, on a reactor */

int kw_vhost_signals_prepare(struct kw_error *err);
/* Adds one to an eventfd, and cannot block. False if it is some other kind of file. */
bool kw_vhost_signal(int fd);

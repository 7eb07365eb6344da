/* Keeping a reservation through a loss of power. Every function on a file may block. */
#pragma once

#include "reservation/reservation.h"

/* Whom an ID stands for, where a front end has to say so. All zeros if it has not. */
struct kw_registrant_name {
	char initiator[252];
	uint16_t port;
	bool has_all_ports;
};

/* What a file holds. */
struct kw_saved_reservation {
	uint8_t disk_uuid[16]; /* All zeros if nothing was ever saved. */
	struct kw_reservation state;
	struct kw_registrant_name names[KW_MAX_REGISTRANTS]; /* In the registrants' order. */
};

/* Returns text for the caller to free, or NULL for want of memory. */
char *kw_reservation_encode(const struct kw_saved_reservation *saved);
/* Takes our format and SPDK's. */
int kw_reservation_decode(struct kw_saved_reservation *saved, const char *text, size_t length,
			  struct kw_error *err);

struct kw_reservation_file;

/* Reads the file, if it exists yet, and keeps every other user from it until it is closed. */
struct kw_reservation_file *kw_reservation_file_open(const char *path,
						     struct kw_saved_reservation *saved,
						     struct kw_error *err);
void kw_reservation_file_close(struct kw_reservation_file *file);
/* Absolute, so that it means the same to a process that starts elsewhere. */
const char *kw_reservation_file_path(const struct kw_reservation_file *file);
/* Replaces the contents durably. After a failure the file holds what it held, which is `old`. */
int kw_reservation_file_save(const struct kw_reservation_file *file,
			     const struct kw_saved_reservation *saved,
			     const struct kw_saved_reservation *old, struct kw_error *err);

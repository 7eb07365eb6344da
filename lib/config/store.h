/* A state file and its journal, for this folder alone. */
#pragma once

#include "config/source.h"

#include <limits.h>
#include <sys/stat.h>

#define KW_STORE_PATH_SIZE (PATH_MAX + 16)
/* No larger file is read, so none is written. */
#define KW_STORE_MAX_MIB 1024U

struct kw_store {
	char path[PATH_MAX]; /* With no symbolic link in it. */
	char journal_path[KW_STORE_PATH_SIZE];
	char new_path[KW_STORE_PATH_SIZE];
	char new_journal_path[KW_STORE_PATH_SIZE];
	int directory_fd;
	int journal_fd;	       /* -1 unless entries can be appended. */
	bool is_half_replaced; /* The file is new, and its journal has yet to be renamed. */
	uint32_t checksum;     /* Of the journal's last line, which the next one includes. */
	struct stat written;   /* The file, as we left it. */
	size_t file_bytes;
	size_t journal_bytes;
	size_t allocated_bytes;
};

/* store.c */

/* Finds the file and locks it, for as long as the process or a successor runs. */
int kw_store_open(struct kw_store *store, const char *path, struct kw_error *err);
bool kw_store_exists(const struct kw_store *store);
/* Replaces the file, and starts an empty journal with room for that many bytes. */
int kw_store_replace(struct kw_store *store, const char *text, size_t room, struct kw_error *err);
void kw_store_check_journal(struct kw_store *store);
int kw_store_reserve(struct kw_store *store, size_t room, struct kw_error *err);
/* After a failure, only kw_store_replace() opens the journal again. */
int kw_store_append(struct kw_store *store, const json_t *entry, struct kw_error *err);
/* For a journal with no entries. */
void kw_store_remove_journal(struct kw_store *store);

/* store_read.c */

/* The file's calls, as the journal leaves them. Changes nothing on disk. */
json_t *kw_store_read(struct kw_store *store, struct kw_error *err);

/* edits.c: a journal's entry is a list of edits to the list of calls. */

/* From the record as it was at kw_edits_settle() to the record as it is. NULL without memory. */
json_t *kw_edits_collect(void);
/* Cannot fail after kw_edits_collect() has succeeded. */
void kw_edits_settle(void);
/* `place` has the members that the loader blames. False if they do not fit the calls. */
bool kw_edits_apply(json_t *calls, json_t *edits, json_t *place);

/* SPDK's old INI format: its syntax, and the tables that say what it means. */
#pragma once

#include "config/source.h"

#define KW_INI_MAX_VALUES 5

struct kw_ini_word {
	const char *text;
	size_t offset;
};

/* One `Key value...` line. */
struct kw_ini_entry {
	const char *section;
	unsigned section_line;
	unsigned line;
	struct kw_ini_word key;
	/* One more is kept than any key takes, so that an error can point at it. */
	struct kw_ini_word values[KW_INI_MAX_VALUES + 1];
	size_t value_count;
};

struct kw_ini {
	struct kw_ini_entry *entries;
	size_t count;
	char *words; /* What the entries point into. */
};

/* The caller frees `entries` and `words`, even after a failure. */
int kw_ini_parse(const struct kw_source *source, struct kw_ini *ini, struct kw_error *err);

enum kw_ini_type {
	KW_INI_TEXT,
	KW_INI_NUMBER,
	KW_INI_BOOL,
	/* The rest do not simply give the parameter of their name. */
	KW_INI_TRANSPORT_ID,
	KW_INI_PRCHK,
	KW_INI_ADDRESS, /* host:port, giving listen_address. */
	KW_INI_MIB,	/* Gives num_blocks, once block_size is known. */
	KW_INI_COPIES,	/* The call is made this often, for disks named after the section. */
	KW_INI_SWITCH,	/* The call is made only if this is true. */
	KW_INI_LABEL,	/* Means nothing. */
	KW_INI_PORTAL,	/* host[:port][@cpumask], giving host and port. */
	KW_INI_CHAP,	/* A word that sets some of the CHAP flags. */
	KW_INI_DIGEST,	/* Likewise for the digests. */
	KW_INI_TAG,	/* The name of a numbered section, giving its number. */
	KW_INI_OWN_TAG, /* The same for the section that it is in, so it needs no line. */
};

/* One value of a key. */
struct kw_ini_field {
	const char *param; /* "object.member" for a member of an object. */
	enum kw_ini_type type;
	bool optional;
	const char *fallback; /* Stands for an optional value, or a whole key, that is left out. */
	const char *section;  /* For a tag: what precedes the number. */
};

/* Tables of keys and of sections end with an entry that has no name. */
struct kw_ini_key {
	const char *name;
	const char *method; /* NULL if the key is ignored or only inherited. */
	struct kw_ini_field fields[KW_INI_MAX_VALUES];
	/* Each line is a call. Otherwise adjacent keys with the same method share one call. */
	bool repeats;
	bool required;
	/* Each line adds to this parameter: an object, or the value itself if it takes only one. */
	const char *list;
	const char *number; /* Digits follow the key's name, and give this member of the object. */
	const char *inherits; /* A key of the section whose value every call of this one takes. */
	const char *warning;  /* Logged for an ignored key that users may rely on. */
};

struct kw_ini_section {
	const char *name; /* In a file, digits may follow it. */
	const char *subsystem;
	const struct kw_ini_key *keys;
	bool repeats; /* Each is an object. Otherwise sections of this name are read as one. */
	const char *feature; /* In place of `keys`: the SPDK method for a feature that we lack. */
	bool has_secrets;    /* A stray word in it is not logged. */
};

/* In the order in which their calls must be made. */
extern const struct kw_ini_section kw_ini_sections[];

/* Stores one value in a call. Fails with the cause, but not the place. */
int kw_ini_store(json_t *call, const struct kw_ini_field *field, const char *text,
		 struct kw_error *err);
/* Appends what a call stands for, once all its values are stored. */
int kw_ini_emit(json_t *calls, json_t *call, const char *section, struct kw_error *err);

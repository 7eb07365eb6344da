/* The parts of the reader for nvmetcli's JSON, which describes the Linux kernel's target. */
#pragma once

#include "config/json_text.h"

/* A value, or NULL if the file has none, and where it or the object that lacks it begins. */
struct kw_nvmet_node {
	json_t *value;
	const char *at;
};

enum kw_nvmet_object {
	KW_NVMET_ROOT,
	KW_NVMET_HOST,
	KW_NVMET_SUBSYSTEM,
	KW_NVMET_NAMESPACE,
	KW_NVMET_PASSTHRU,
	KW_NVMET_PORT,
	KW_NVMET_ANA_GROUP,
	KW_NVMET_REFERRAL,
};

/* Fails if an attribute is unknown, missing or of the wrong type, or asks for what we lack. */
int kw_nvmet_check(struct kw_json_file *file, struct kw_nvmet_node object,
		   enum kw_nvmet_object kind);

/* A name is a key, or a group and a key: "attr.serial". */
struct kw_nvmet_node kw_nvmet_member(struct kw_nvmet_node object, const char *name);
/* Each gives NULL or -1 if the attribute is missing or malformed. */
const char *kw_nvmet_text(struct kw_nvmet_node object, const char *name);
json_int_t kw_nvmet_number(struct kw_nvmet_node object, const char *name);
int kw_nvmet_flag(struct kw_nvmet_node object, const char *name);

bool kw_nvmet_recognise(json_t *root);
int kw_nvmet_translate(struct kw_json_file *file, json_t *value);

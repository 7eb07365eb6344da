/* How a subsystem is named and where it is reached. */
#pragma once

#include "spec/command.h"

#define KW_NQN_MAX 223

/*
 * Fails, with -EINVAL and the rule that is broken, unless `nqn` is a well-formed name. With
 * `free_form` any printable text will do, as it does for Linux's target.
 */
int kw_nqn_check(const char *nqn, bool free_form, struct kw_error *err);

/* The fields of a transport ID as they were written. Those not given are empty. */
struct kw_transport_id {
	char trtype[32];
	char adrfam[8];
	char traddr[NVMF_TRADDR_SIZE + 1];
	char trsvcid[NVMF_TRSVCID_SIZE + 1];
	char subnqn[KW_NQN_MAX + 1];
	char hostnqn[KW_NQN_MAX + 1];
	char hostaddr[NVMF_TRADDR_SIZE + 1];
	char hostsvcid[NVMF_TRSVCID_SIZE + 1];
	char alt_traddr[NVMF_TRADDR_SIZE + 1];
	char ns[12];
	char priority[12];
};

/* Parses "trtype:TCP traddr=::1 ...". An unknown key is logged and skipped. */
int kw_transport_id_parse(struct kw_transport_id *id, const char *text, struct kw_error *err);

/* Takes "IPv4" or "IPv6" in any case, giving AF_INET or AF_INET6; NULL or "" gives AF_UNSPEC. */
int kw_adrfam_parse(const char *adrfam, int *family, struct kw_error *err);
const char *kw_adrfam_name(int family);

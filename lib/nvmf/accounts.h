/* For --metrics: what outlasts controllers, of a subsystem and of its hosts. Control code's. */
#pragma once

#include "util/util.h"

struct kw_nvmf_ctrlr;
struct kw_subsystem;

enum kw_account_figure {
	KW_ACCOUNT_READS,
	KW_ACCOUNT_WRITES,
	KW_ACCOUNT_BYTES_READ,
	KW_ACCOUNT_BYTES_WRITTEN,
	KW_ACCOUNT_CONNECTS,
	KW_ACCOUNT_CONTROLLERS,
	KW_ACCOUNT_CONNECTIONS,
	KW_ACCOUNT_FIGURES,
};

struct kw_account {
	uint64_t figures[KW_ACCOUNT_FIGURES];
};

struct kw_host_account {
	struct kw_account past;
	struct kw_account sum; /* During a scrape. */
	unsigned int controllers;
	struct kw_accounts *accounts;
	LIST_ENTRY(kw_host_account) link;
	TAILQ_ENTRY(kw_host_account) absent_link;
	char nqn[];
};

/* A subsystem's. All zeros at first. */
struct kw_accounts {
	struct kw_account past;
	LIST_HEAD(, kw_host_account) hosts;
	void *hosts_by_nqn;
};

/* `sign` is 1 or -1. */
void kw_account_add_traffic(struct kw_account *account, const struct kw_nvmf_ctrlr *ctrlr,
			    int64_t sign);

void kw_accounts_join(struct kw_nvmf_ctrlr *ctrlr, const char *hostnqn);
/* The controller has no queues left. */
void kw_accounts_leave(struct kw_nvmf_ctrlr *ctrlr);
/* The subsystem has no controllers left. */
void kw_accounts_free(struct kw_accounts *accounts);

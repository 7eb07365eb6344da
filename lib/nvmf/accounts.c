/* Opening and closing accounts. They use what the queues count for the SMART log. */
#include "handover/handover.h"
#include "metrics/metrics.h"
#include "nvmf/ctrlr.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* On all subsystems together. Hosts choose their own names, so there must be a bound. */
#define MAX_HOST_ACCOUNTS 4096

/* Those with no controller, the one that left first at the head. */
static TAILQ_HEAD(, kw_host_account) absent = TAILQ_HEAD_INITIALIZER(absent);
static unsigned int host_account_count;

static int compare_nqns(const void *a, const void *b)
{
	return strcmp(a, b);
}

static void free_absent(struct kw_host_account *host)
{
	tdelete(host->nqn, &host->accounts->hosts_by_nqn, compare_nqns);
	TAILQ_REMOVE(&absent, host, absent_link);
	LIST_REMOVE(host, link);
	host_account_count--;
	free(host);
}

/* NULL if there is no room. */
static struct kw_host_account *find_or_open(struct kw_accounts *accounts, const char *nqn)
{
	char *const *found = tfind(nqn, &accounts->hosts_by_nqn, compare_nqns);
	struct kw_host_account *host;

	if (found)
		return (struct kw_host_account *)(*found - offsetof(struct kw_host_account, nqn));
	if (host_account_count == MAX_HOST_ACCOUNTS && !TAILQ_EMPTY(&absent))
		free_absent(TAILQ_FIRST(&absent));
	size_t nqn_size = strlen(nqn) + 1;

	host = host_account_count < MAX_HOST_ACCOUNTS ? calloc(1, sizeof(*host) + nqn_size) : NULL;
	if (!host)
		return NULL;
	memcpy(host->nqn, nqn, nqn_size);
	if (!tsearch(host->nqn, &accounts->hosts_by_nqn, compare_nqns)) {
		free(host);
		return NULL;
	}
	host->accounts = accounts;
	LIST_INSERT_HEAD(&accounts->hosts, host, link);
	TAILQ_INSERT_TAIL(&absent, host, absent_link);
	host_account_count++;
	return host;
}

void kw_account_add_traffic(struct kw_account *account, const struct kw_nvmf_ctrlr *ctrlr,
			    int64_t sign)
{
	struct kw_traffic traffic = {0};

	kw_ctrlr_traffic(ctrlr, &traffic);
	account->figures[KW_ACCOUNT_READS] += sign * traffic.reads;
	account->figures[KW_ACCOUNT_WRITES] += sign * traffic.writes;
	account->figures[KW_ACCOUNT_BYTES_READ] += sign * traffic.bytes_read;
	account->figures[KW_ACCOUNT_BYTES_WRITTEN] += sign * traffic.bytes_written;
}

static void book_traffic(const struct kw_nvmf_ctrlr *ctrlr, int64_t sign)
{
	kw_account_add_traffic(&ctrlr->subsystem->accounts.past, ctrlr, sign);
	if (ctrlr->account)
		kw_account_add_traffic(&ctrlr->account->past, ctrlr, sign);
}

void kw_accounts_join(struct kw_nvmf_ctrlr *ctrlr, const char *hostnqn)
{
	struct kw_accounts *accounts = &ctrlr->subsystem->accounts;
	bool is_new = !kw_handover_is_inheriting();

	accounts->past.figures[KW_ACCOUNT_CONNECTS] += is_new;
	/* Anybody may use discovery, and could push the real hosts out. */
	if (!kw_metrics_are_enabled() || kw_is_discovery(ctrlr->subsystem))
		return;
	struct kw_host_account *host = find_or_open(accounts, hostnqn);

	if (!host)
		return;
	if (host->controllers++ == 0)
		TAILQ_REMOVE(&absent, host, absent_link);
	host->past.figures[KW_ACCOUNT_CONNECTS] += is_new;
	ctrlr->account = host;
}

void kw_accounts_leave(struct kw_nvmf_ctrlr *ctrlr)
{
	book_traffic(ctrlr, 1);
	if (ctrlr->account && --ctrlr->account->controllers == 0)
		TAILQ_INSERT_TAIL(&absent, ctrlr->account, absent_link);
}

void kw_accounts_free(struct kw_accounts *accounts)
{
	struct kw_host_account *host;
	struct kw_host_account *next;

	LIST_FOREACH_SAFE(host, &accounts->hosts, link, next)
		free_absent(host);
}

/* Prometheus takes a counter that fell to have restarted from 0, and would see this as a burst. */
static void discount_inherited_traffic(void)
{
	const struct kw_subsystem *subsystem;
	const struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link)
			book_traffic(ctrlr, -1);
	}
}

static struct kw_handover_part accounts_part = {
	.name = "nvmf_metrics",
	.rank = KW_RANK_BASE, /* Before any queue starts. */
	.start = discount_inherited_traffic,
};

KW_HANDOVER_REGISTER(accounts_part)

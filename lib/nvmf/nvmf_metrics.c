/* The metrics of subsystems and their hosts: each one's account, and its live controllers. */
#include "metrics/metrics.h"
#include "nvmf/ctrlr.h"

static void add_live(struct kw_account *sum, const struct kw_nvmf_ctrlr *ctrlr)
{
	kw_account_add_traffic(sum, ctrlr, 1);
	if (!ctrlr->admin)
		return;
	sum->figures[KW_ACCOUNT_CONTROLLERS]++;
	sum->figures[KW_ACCOUNT_CONNECTIONS] += 1 + ctrlr->io_queue_count;
}

static void collect_subsystems(struct kw_metric_rows *rows)
{
	const struct kw_subsystem *subsystem;
	const struct kw_nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		struct kw_account sum = subsystem->accounts.past;

		if (kw_is_discovery(subsystem) && kw_target.discovery_deletion)
			continue;
		TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link)
			add_live(&sum, ctrlr);
		kw_metric_row(rows, (const char *[]){subsystem->options.nqn}, sum.figures);
	}
}

static void collect_hosts(struct kw_metric_rows *rows)
{
	const struct kw_subsystem *subsystem;
	const struct kw_nvmf_ctrlr *ctrlr;
	struct kw_host_account *host;

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		LIST_FOREACH(host, &subsystem->accounts.hosts, link)
			host->sum = host->past;
		TAILQ_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
			if (ctrlr->account)
				add_live(&ctrlr->account->sum, ctrlr);
		}
		LIST_FOREACH(host, &subsystem->accounts.hosts, link)
			kw_metric_row(rows, (const char *[]){subsystem->options.nqn, host->nqn},
				      host->sum.figures);
	}
}

/* In the order of kw_account_figure. */
/* clang-format off */
#define ACCOUNT_METRICS(prefix) { \
	{prefix "reads_total", KW_METRIC_COUNTER, "Read commands that succeeded."}, \
	{prefix "writes_total", KW_METRIC_COUNTER, "Write commands that succeeded."}, \
	{prefix "read_bytes_total", KW_METRIC_COUNTER, "Bytes that Read commands returned."}, \
	{prefix "written_bytes_total", KW_METRIC_COUNTER, "Bytes that Write commands stored."}, \
	{prefix "controllers_created_total", KW_METRIC_COUNTER, "Times that a host connected."}, \
	{prefix "controllers", KW_METRIC_GAUGE, "Controllers that hosts have now."}, \
	{prefix "connections", KW_METRIC_GAUGE, "Admin and I/O queues of those controllers."}, \
	{0}, \
}
/* clang-format on */

static const struct kw_metric subsystem_metrics[] = ACCOUNT_METRICS("keelway_nvmf_subsystem_");
static const struct kw_metric host_metrics[] = ACCOUNT_METRICS("keelway_nvmf_host_");
static struct kw_metric_table subsystem_table = {
	{"subsystem"}, subsystem_metrics, collect_subsystems};
static struct kw_metric_table host_table = {{"subsystem", "host"}, host_metrics, collect_hosts};

KW_METRICS_REGISTER(subsystem_table)
KW_METRICS_REGISTER(host_table)

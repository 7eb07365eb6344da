/* The target's part of each reactor, and the choice of one for a queue. */
#include "nvmf/target.h"

#include <errno.h>
#include <stdlib.h>

/* One for each pinned reactor, and then the service reactor's. */
static struct kw_group *groups;

int kw_groups_start(struct kw_error *err)
{
	unsigned int count = kw_reactor_count();

	if (groups)
		return 0;
	if (count == 0)
		return kw_fail(err, -ENOTSUP, "this program has no reactors to serve hosts on");
	groups = kw_lines_alloc((count + 1) * sizeof(*groups));
	if (!groups)
		return kw_fail(err, -ENOMEM, "no memory for the poll groups");
	for (unsigned int i = 0; i <= count; i++) {
		groups[i] = (struct kw_group){
			.reactor = i < count ? kw_reactor_at(i) : kw_service_reactor(),
			.index = i,
		};
		if (i < count)
			groups[i].node = kw_cpu_node(kw_reactor_describe(groups[i].reactor).cpu);
		TAILQ_INIT(&groups[i].queues);
	}
	return 0;
}

void kw_groups_stop(void)
{
	free(groups);
	groups = NULL;
}

struct kw_group *kw_group_at(unsigned int index)
{
	return &groups[index];
}

struct kw_group *kw_service_group(void)
{
	return &groups[kw_reactor_count()];
}

static void do_nothing(void *arg)
{
}

void kw_groups_synchronize(void)
{
	for (unsigned int i = 0; i < kw_reactor_count(); i++)
		kw_reactor_call(kw_reactor_at(i), do_nothing, NULL);
}

static bool may_serve(const struct kw_group *group)
{
	return CPU_COUNT(&kw_target.serving_cpus) == 0 ||
	       CPU_ISSET(kw_reactor_describe(group->reactor).cpu, &kw_target.serving_cpus);
}

static bool is_better(const struct kw_group *a, const struct kw_group *b, bool admin, int near_node)
{
	if (a->placed_now[admin] != b->placed_now[admin])
		return a->placed_now[admin] < b->placed_now[admin];
	if ((a->node == near_node) != (b->node == near_node))
		return a->node == near_node;
	return a->placed_ever[admin] < b->placed_ever[admin];
}

struct kw_group *kw_group_place(bool admin, int near_node)
{
	struct kw_group *best = NULL;

	for (unsigned int i = 0; i < kw_reactor_count(); i++) {
		if (may_serve(&groups[i]) &&
		    (!best || is_better(&groups[i], best, admin, near_node)))
			best = &groups[i];
	}
	assert(best);
	best->placed_now[admin]++;
	best->placed_ever[admin]++;
	return best;
}

void kw_group_unplace(struct kw_group *group, bool admin)
{
	group->placed_now[admin]--;
}

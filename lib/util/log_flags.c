/* The components whose debug lines can be turned on by name. */
#include "util/util.h"

#include <string.h>

static struct kw_log_flag *flags;

void kw_log_flag_register(struct kw_log_flag *flag)
{
	struct kw_log_flag **place = &flags;

	while (*place && strcmp((*place)->name, flag->name) < 0)
		place = &(*place)->next;
	flag->next = *place;
	*place = flag;
}

struct kw_log_flag *kw_log_flags(void)
{
	return flags;
}

bool kw_log_flag_set(const char *name, bool enabled)
{
	bool all = strcasecmp(name, "all") == 0;
	bool found = all;

	for (struct kw_log_flag *flag = flags; flag; flag = flag->next) {
		if (all || strcasecmp(flag->name, name) == 0) {
			flag->enabled = enabled;
			found = true;
		}
	}
	return found;
}

/* iSCSI in a live upgrade. The portals are shared, and sessions end. lib/scsi keeps the rest. */
#include "handover/handover.h"
#include "iscsi/login/login.h"

#include <errno.h>

/* The portals accept nothing by now. If they do again, initiators come back by themselves. */
static int wind_down(struct kw_error *err)
{
	unsigned int sessions = kw_iscsi_count_sessions();

	if (!kw_iscsi_end_all())
		return kw_fail(err, -ETIMEDOUT,
			       "the I/O of an iSCSI session has not ended within %d s; a back end "
			       "may hang",
			       KW_DRAIN_TIMEOUT_MS / 1000);
	if (sessions > 0)
		kw_handover_remark("iSCSI sessions closed: %u. Their initiators log in again",
				   sessions);
	return 0;
}

static struct kw_handover_part iscsi_part = {
	.name = "iscsi",
	.rank = KW_RANK_FRONT_ENDS,
	.wind_down = wind_down,
};

KW_HANDOVER_REGISTER(iscsi_part)

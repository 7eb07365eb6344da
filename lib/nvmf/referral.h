/* Referrals: entries of the discovery log that name what another target serves. */
#pragma once

#include "nvmf/target.h"

#define KW_MAX_REFERRALS 256

struct kw_referral {
	const struct kw_nvmf_transport_ops *type; /* This target need not have that transport. */
	union kw_address address;
	char subnqn[KW_NQN_MAX + 1];
	bool secure_channel;
	struct kw_record *record;
};

/* With the control lock. They are in the order in which they were added; NULL follows the last. */
const struct kw_referral *kw_referral_at(unsigned int index);

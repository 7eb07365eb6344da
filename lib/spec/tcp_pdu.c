#include "spec/tcp_pdu.h"

#include <string.h>

uint32_t kw_pdu_build_termination(uint8_t pdu[KW_PDU_TERM_MAX], enum kw_pdu_type type,
				  const struct kw_pdu_fault *fault, const void *culprit,
				  uint32_t culprit_length)
{
	uint32_t quoted = KW_MIN(culprit_length, KW_PDU_TERM_DATA_MAX);
	struct kw_pdu_terminate request = {
		.header.type = type,
		.header.header_length = sizeof(request),
		.header.length = sizeof(request) + quoted,
		.code = fault->code,
		.information = fault->information,
	};

	memcpy(pdu, &request, sizeof(request));
	if (quoted > 0)
		memcpy(pdu + sizeof(request), culprit, quoted);
	return request.header.length;
}

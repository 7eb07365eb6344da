#include "util/util.h"

size_t kw_utf8_length(const unsigned char *text)
{
	static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};

	if (text[0] < 0x80)
		return 1;
	size_t length = __builtin_clz(~((uint32_t)text[0] << 24));

	if (length < 2 || length > 4)
		return 0;
	uint32_t point = text[0] & 0x7fU >> length;

	for (size_t i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		point = point << 6 | (text[i] & 0x3f);
	}
	bool surrogate = point >= 0xd800 && point <= 0xdfff;

	return point < smallest[length] || point > 0x10ffff || surrogate ? 0 : length;
}

size_t kw_printable_length(const char *text)
{
	const unsigned char *bytes = (const unsigned char *)text;
	/* U+0080 to U+009F are control characters too. */
	bool is_control =
		bytes[0] < ' ' || bytes[0] == 0x7f || (bytes[0] == 0xc2 && bytes[1] < 0xa0);

	return is_control ? 0 : kw_utf8_length(bytes);
}

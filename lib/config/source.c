/* Reads a configuration file as text, and points at places in it. */
#include "config/source.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_FILE_MIB 64U
#define UTF8_BOM "\xef\xbb\xbf"

static bool has_at(const struct kw_source *source, size_t offset, const char *bytes)
{
	return strncmp(source->text + offset, bytes, strlen(bytes)) == 0;
}

unsigned kw_source_line(const struct kw_source *source, size_t offset)
{
	unsigned line = 1;

	for (size_t i = 0; i < offset; i++)
		line += source->text[i] == '\n';
	return line;
}

void kw_source_blame(const struct kw_source *source, size_t offset, struct kw_error *err)
{
	unsigned column = 1;

	/* Editors count characters, so UTF-8 continuation bytes do not count. */
	for (size_t i = offset; i > 0 && source->text[i - 1] != '\n'; i--)
		column += (source->text[i - 1] & 0xc0) != 0x80;
	kw_error_prefix(err, "%s: line %u, column %u", source->path, kw_source_line(source, offset),
			column);
}

int kw_source_check_typography(const struct kw_source *source, size_t offset, struct kw_error *err)
{
	static const char *const quotes[] = {"\u2018", "\u2019", "\u201c", "\u201d", "\u201e"};
	static const char *const blanks[] = {"\u00a0", "\u200b", "\u202f", "\u3000", UTF8_BOM};

	for (size_t i = 0; i < KW_COUNT_OF(quotes); i++) {
		if (has_at(source, offset, quotes[i]))
			return kw_source_fail(source, offset, err,
					      "curly quote %s; replace it with a straight one (\")",
					      quotes[i]);
	}
	for (size_t i = 0; i < KW_COUNT_OF(blanks); i++) {
		if (has_at(source, offset, blanks[i]))
			return kw_source_fail(source, offset, err,
					      "non-breaking or invisible space; replace it with an "
					      "ordinary one");
	}
	return 0;
}

/* Reads to the end without asking for the size, since a pipe has none. Gives a negative errno. */
static int read_all(struct kw_source *source, int fd, size_t max_bytes)
{
	size_t capacity = 0;

	while (source->length <= max_bytes) {
		if (source->length == capacity) {
			capacity = KW_MIN(2 * capacity + BUFSIZ, max_bytes + 1);
			char *larger = realloc(source->text, capacity + 1);

			if (!larger)
				return -ENOMEM;
			source->text = larger;
		}
		ssize_t count = read(fd, source->text + source->length, capacity - source->length);

		if (count < 0 && errno != EINTR)
			return -errno;
		if (count == 0) {
			source->text[source->length] = '\0';
			return 0;
		}
		source->length += KW_MAX(count, 0);
	}
	return -EFBIG;
}

static bool is_utf16(const struct kw_source *source)
{
	const char *text = source->text;

	if (has_at(source, 0, "\xff\xfe") || has_at(source, 0, "\xfe\xff"))
		return true;
	/* Without a BOM, every other byte of ASCII text is zero. */
	return source->length >= 4 && !text[0] != !text[1] && !text[0] == !text[2] &&
	       !text[1] == !text[3];
}

static void drop_bom_and_returns(struct kw_source *source)
{
	char *text = source->text;
	size_t length = 0;

	for (size_t i = has_at(source, 0, UTF8_BOM) ? strlen(UTF8_BOM) : 0; i < source->length;
	     i++) {
		if (text[i] != '\r')
			text[length++] = text[i];
		else if (text[i + 1] != '\n')
			text[length++] = '\n';
	}
	text[length] = '\0';
	source->length = length;
}

int kw_source_read_up_to(struct kw_source *source, const char *path, unsigned int max_mib,
			 struct kw_error *err)
{
	*source = (struct kw_source){.path = path};

	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);

	if (fd < 0)
		return kw_fail(err, -errno, "%s: cannot open the configuration file: %s", path,
			       kw_strerror(errno));
	int status = read_all(source, fd, (size_t)max_mib * KW_MIB);

	close(fd);
	if (status == -EFBIG)
		return kw_fail(err, status,
			       "%s: larger than %u MiB, the limit for a configuration file; is it "
			       "a disk image?",
			       path, max_mib);
	if (status != 0)
		return kw_fail(err, status, "%s: cannot read the configuration file: %s", path,
			       kw_strerror(status));
	if (is_utf16(source))
		return kw_source_fail(source, 0, err,
				      "the file is in UTF-16; save it as UTF-8, or convert it with "
				      "`iconv -f UTF-16 -t UTF-8`");
	drop_bom_and_returns(source);
	if (strlen(source->text) < source->length)
		return kw_source_fail(source, strlen(source->text), err,
				      "NUL byte; the file is damaged, or is not text");
	return 0;
}

int kw_source_read(struct kw_source *source, const char *path, struct kw_error *err)
{
	return kw_source_read_up_to(source, path, MAX_FILE_MIB, err);
}

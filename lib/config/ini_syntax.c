/* Splits an INI file into sections, keys and values. */
#include "config/ini.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ENTRIES (256 * (size_t)KW_KIB)

struct scanner {
	const struct kw_source *source;
	struct kw_ini *ini;
	struct kw_error *err;
	const char *at;
	char *free_words;
	size_t capacity;
	unsigned line;
	const char *section;
	unsigned section_line;
};

static size_t offset_of(const struct scanner *scanner)
{
	return scanner->at - scanner->source->text;
}

#define fail_here(scanner, ...) \
	kw_source_fail((scanner)->source, offset_of(scanner), (scanner)->err, __VA_ARGS__)

static int check_typography(const struct scanner *scanner)
{
	return kw_source_check_typography(scanner->source, offset_of(scanner), scanner->err);
}

/* Steps over a backslash that ends a line, and over the line break. */
static void join_lines(struct scanner *scanner)
{
	while (*scanner->at == '\\') {
		const char *end = scanner->at + 1 + strspn(scanner->at + 1, " \t");

		if (*end != '\n' && *end != '\0')
			return;
		scanner->at = end + (*end == '\n');
		scanner->line++;
	}
}

/* The current character, with '\n' for the end of the file too. */
static int peek(struct scanner *scanner)
{
	join_lines(scanner);
	return *scanner->at != '\0' ? (unsigned char)*scanner->at : '\n';
}

static void skip_blanks(struct scanner *scanner)
{
	while (isblank(peek(scanner)))
		scanner->at++;
}

/* Skips blanks and a comment. True if the line holds nothing more. */
static bool reach_line_end(struct scanner *scanner)
{
	skip_blanks(scanner);
	/* A path may begin with two slashes, and a comment has a blank after them. */
	if (peek(scanner) == '#' || peek(scanner) == ';' || strncmp(scanner->at, "// ", 3) == 0)
		scanner->at = strchrnul(scanner->at, '\n');
	return peek(scanner) == '\n';
}

static struct kw_ini_word begin_word(const struct scanner *scanner)
{
	return (struct kw_ini_word){.text = scanner->free_words, .offset = offset_of(scanner)};
}

static void take_character(struct scanner *scanner)
{
	*scanner->free_words++ = *scanner->at++;
}

static struct kw_ini_word scan_name(struct scanner *scanner)
{
	struct kw_ini_word name = begin_word(scanner);

	while (isalnum(peek(scanner)) || strchr("_-.", peek(scanner)))
		take_character(scanner);
	*scanner->free_words++ = '\0';
	return name;
}

static int scan_quoted(struct scanner *scanner)
{
	size_t opening = offset_of(scanner);
	char quote = *scanner->at++;

	while (peek(scanner) != quote && peek(scanner) != '\n')
		take_character(scanner);
	if (peek(scanner) == quote) {
		scanner->at++;
		return 0;
	}
	for (size_t at = opening; at < offset_of(scanner); at++) {
		if (kw_source_check_typography(scanner->source, at, scanner->err) != 0)
			return -1;
	}
	return kw_source_fail(scanner->source, opening, scanner->err,
			      "this quote is not closed on its line; a %c is missing", quote);
}

static int scan_value(struct scanner *scanner, struct kw_ini_word *value)
{
	*value = begin_word(scanner);
	while (!isblank(peek(scanner)) && peek(scanner) != '\n') {
		if (check_typography(scanner) != 0)
			return -1;
		if (peek(scanner) != '"' && peek(scanner) != '\'')
			take_character(scanner);
		else if (scan_quoted(scanner) != 0)
			return -1;
	}
	*scanner->free_words++ = '\0';
	return 0;
}

static int scan_section(struct scanner *scanner)
{
	scanner->section_line = scanner->line;
	scanner->at++;
	skip_blanks(scanner);
	scanner->section = scanner->free_words;
	/* Without its blanks, so that [Subsystem 1] is not taken for an unknown section. */
	for (; isgraph(peek(scanner)) && peek(scanner) != ']'; skip_blanks(scanner))
		take_character(scanner);
	*scanner->free_words++ = '\0';
	if (check_typography(scanner) != 0)
		return -1;
	if (peek(scanner) != ']')
		return fail_here(scanner, "a ']' is missing after the section's name");
	scanner->at++;
	if (reach_line_end(scanner))
		return 0;
	if (check_typography(scanner) != 0)
		return -1;
	return fail_here(scanner, "text follows [%.64s]; put each key on a line of its own",
			 scanner->section);
}

static int add_entry(struct scanner *scanner, const struct kw_ini_entry *entry)
{
	struct kw_ini *ini = scanner->ini;

	if (ini->count == MAX_ENTRIES)
		return fail_here(scanner, "more than %zu keys, the limit for an INI file; use JSON",
				 MAX_ENTRIES);
	if (ini->count == scanner->capacity) {
		scanner->capacity = 2 * scanner->capacity + 64;
		void *larger = reallocarray(ini->entries, scanner->capacity, sizeof(*entry));

		if (!larger)
			return kw_config_no_memory(scanner->err);
		ini->entries = larger;
	}
	ini->entries[ini->count++] = *entry;
	return 0;
}

static int scan_entry(struct scanner *scanner)
{
	struct kw_ini_entry entry = {
		.section = scanner->section,
		.section_line = scanner->section_line,
		.line = scanner->line,
		.key = scan_name(scanner),
	};

	if (check_typography(scanner) != 0)
		return -1;
	if (!entry.section)
		return kw_source_fail(scanner->source, entry.key.offset, scanner->err,
				      "this is neither JSON, which begins with '{', nor SPDK's INI "
				      "format, which begins with a [Section]");
	if (entry.key.text[0] == '\0' || !strchr(" \t\n=:", peek(scanner)))
		return fail_here(scanner, "expected `Key value...`, a [Section] or a # comment");
	/* The format has no separator, but habit puts one in. */
	skip_blanks(scanner);
	if (peek(scanner) == '=' || peek(scanner) == ':')
		scanner->at++;
	while (!reach_line_end(scanner)) {
		struct kw_ini_word value;

		if (scan_value(scanner, &value) != 0)
			return -1;
		if (entry.value_count < KW_COUNT_OF(entry.values))
			entry.values[entry.value_count++] = value;
	}
	return add_entry(scanner, &entry);
}

int kw_ini_parse(const struct kw_source *source, struct kw_ini *ini, struct kw_error *err)
{
	/* A word's NUL takes the room of the character that ends it, or of the file's own NUL. */
	*ini = (struct kw_ini){.words = malloc(source->length + 1)};
	if (!ini->words)
		return kw_config_no_memory(err);

	struct scanner scanner = {
		.source = source,
		.ini = ini,
		.err = err,
		.at = source->text,
		.free_words = ini->words,
	};

	for (scanner.line = 1; *scanner.at != '\0'; scanner.line++) {
		if (!reach_line_end(&scanner) &&
		    (peek(&scanner) == '[' ? scan_section(&scanner) : scan_entry(&scanner)) != 0)
			return -1;
		scanner.at += *scanner.at == '\n';
	}
	return 0;
}

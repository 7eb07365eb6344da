/* What jansson leaves out: comments, where a value is in the text, and why a parse failed. */
#include "config/json_text.h"

#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\n"
#define PUNCTUATION "{}[],:"
#define TRACKED_DEPTH 32

/* A string that is not closed ends with its line. */
static const char *token_end(const char *token)
{
	const char *at = token + 1;

	if (*token == '\0')
		return token;
	if (strchr(PUNCTUATION, *token))
		return at;
	if (*token != '"')
		return at + strcspn(at, BLANKS PUNCTUATION "\"/#");
	while (*at != '\0' && *at != '"' && *at != '\n')
		at += at[0] == '\\' && at[1] != '\0' ? 2 : 1;
	return at + (*at == '"');
}

static const char *skip_blanks(const char *at)
{
	return at + strspn(at, BLANKS);
}

static const char *next_token(const char *token)
{
	return skip_blanks(token_end(token));
}

static bool opens(char token)
{
	return token == '{' || token == '[';
}

static bool closes(char token)
{
	return token == '}' || token == ']';
}

const char *kw_json_first_item(const char *container)
{
	return next_token(skip_blanks(container));
}

const char *kw_json_next_item(const char *item)
{
	for (int depth = 0; depth > 0 || (*item != ',' && !closes(*item)); item = next_token(item))
		depth += opens(*item) - closes(*item);
	return next_token(item);
}

const char *kw_json_member_value(const char *item)
{
	return next_token(next_token(item));
}

/* jansson keeps an object's members in the order of the text. */
const char *kw_json_find_member(json_t *object, const char *at, const char *name)
{
	const char *item = kw_json_first_item(at);
	const char *key;
	json_t *value;

	json_object_foreach(object, key, value) {
		if (strcmp(key, name) == 0)
			break;
		item = kw_json_next_item(item);
	}
	return item;
}

/* Calls come nearly in file order, so that counting from the last one keeps loading linear. */
unsigned kw_json_line(struct kw_json_file *file, const char *at)
{
	while (file->plain + file->counted < at)
		file->newlines += file->source->text[file->counted++] == '\n';
	while (file->plain + file->counted > at)
		file->newlines -= file->source->text[--file->counted] == '\n';
	return file->newlines + 1;
}

static int blank_comments(const struct kw_source *source, char *plain, struct kw_error *err)
{
	for (const char *at = skip_blanks(plain); *at != '\0';) {
		const char *end;

		if (at[0] == '#' || (at[0] == '/' && at[1] == '/')) {
			end = strchrnul(at, '\n');
		} else if (at[0] == '/' && at[1] == '*') {
			end = strstr(at + 2, "*/");
			if (!end)
				return kw_source_fail(source, at - plain, err,
						      "this comment never ends; close it with */");
			end += 2;
		} else {
			at = next_token(at);
			continue;
		}
		memset(plain + (at - plain), ' ', end - at);
		at = skip_blanks(end);
	}
	return 0;
}

/* The surroundings of a syntax error, as offsets. */
struct mistake {
	size_t token;	 /* The one that the parser could not take, or the end of the text. */
	size_t previous; /* The one before it. */
	size_t opener;	 /* The innermost bracket still open, if `inside`. */
	bool inside;
};

static struct mistake locate(const char *plain, const json_error_t *error)
{
	bool at_end = json_error_code(error) == json_error_premature_end_of_input &&
		      strstr(error->text, "end of file");
	struct mistake mistake = {0};
	size_t openers[TRACKED_DEPTH] = {0};
	size_t depth = 0;
	const char *token = skip_blanks(plain);

	for (; *token != '\0' && (at_end || token_end(token) < plain + error->position);
	     token = next_token(token)) {
		mistake.previous = token - plain;
		if (opens(*token) && depth < TRACKED_DEPTH)
			openers[depth] = mistake.previous;
		depth += opens(*token) - (closes(*token) && depth > 0);
	}
	mistake.token = token - plain;
	mistake.inside = depth > 0 && depth <= TRACKED_DEPTH;
	if (mistake.inside)
		mistake.opener = openers[depth - 1];
	return mistake;
}

/* A curly quote that was meant to close a string only trips the parser further along the line. */
static int check_line_typography(const struct kw_source *source, const char *plain,
				 const struct mistake *mistake, struct kw_error *err)
{
	size_t end = token_end(plain + mistake->token) - plain;
	size_t at = mistake->token;

	while (at > 0 && source->text[at - 1] != '\n')
		at--;
	for (; at < end; at++) {
		if (plain[at] != ' ' && kw_source_check_typography(source, at, err) != 0)
			return -1;
	}
	return 0;
}

static int check_punctuation(const struct kw_source *source, const char *plain,
			     const struct mistake *mistake, struct kw_error *err)
{
	char token = plain[mistake->token];
	char previous = plain[mistake->previous];
	char opener = plain[mistake->opener];
	char closer = opener == '{' ? '}' : ']';
	unsigned opened = kw_source_line(source, mistake->opener);
	bool is_key = token == '"' && *next_token(plain + mistake->token) == ':';

	if (token == '\0')
		return kw_source_fail(
			source, token_end(plain + mistake->previous) - plain, err,
			"the file ends, but the '%c' of line %u is not closed; a '%c' "
			"is missing, or the file was cut short",
			opener, opened, closer);
	if (previous == ',' && closes(token))
		return kw_source_fail(source, mistake->previous, err,
				      "trailing comma before '%c'; remove it", token);
	if ((closes(token) && token != closer) ||
	    (opener == '{' && previous == ',' && opens(token)))
		return kw_source_fail(
			source, mistake->token, err,
			"unexpected '%c', as the '%c' of line %u is not closed; a '%c' "
			"is missing before here",
			token, opener, opened, closer);
	if (!strchr("{[,:", previous) && (is_key || opens(token)))
		return kw_source_fail(source, mistake->token, err,
				      "a comma is missing before here");
	return 0;
}

static int explain(const struct kw_source *source, const char *plain, const json_error_t *error,
		   struct kw_error *err)
{
	struct mistake mistake = locate(plain, error);
	const char *token = plain + mistake.token;

	if (json_error_code(error) == json_error_out_of_memory)
		return kw_config_no_memory(err);
	if (json_error_code(error) == json_error_invalid_utf8)
		return kw_source_fail(source, error->position, err,
				      "this is not UTF-8; save the file as UTF-8");
	if (json_error_code(error) == json_error_null_character)
		return kw_source_fail(source, mistake.token, err,
				      "this string holds a NUL (\\u0000); remove it");
	if (check_line_typography(source, plain, &mistake, err) != 0)
		return -1;
	if (mistake.inside && check_punctuation(source, plain, &mistake, err) != 0)
		return -1;
	if (*token == '\'')
		return kw_source_fail(source, mistake.token, err,
				      "single quote; JSON takes double quotes (\")");
	if (*token == '"' && (token_end(token) == token + 1 || token_end(token)[-1] != '"'))
		return kw_source_fail(source, mistake.token, err,
				      "this string is not closed on its line; a '\"' is missing");
	if (json_error_code(error) == json_error_end_of_input_expected)
		return kw_source_fail(source, mistake.token, err,
				      "text follows the end of the configuration; remove it, or "
				      "look for one '}' too many");
	return kw_source_fail(source, mistake.token, err, "not valid JSON: %s", error->text);
}

json_t *kw_json_parse_source(const struct kw_source *source, char **plain, struct kw_error *err)
{
	json_error_t error;

	*plain = strdup(source->text);
	if (!*plain) {
		kw_config_no_memory(err);
		return NULL;
	}
	if (blank_comments(source, *plain, err) != 0)
		return NULL;

	json_t *root = kw_json_parse(*plain, source->length, JSON_REJECT_DUPLICATES, &error);

	if (root)
		return root;
	/* Integers beyond 63 bits are parsed from a longer copy of the text. */
	error.position = KW_MIN(error.position, (int)source->length);
	explain(source, *plain, &error, err);
	return NULL;
}

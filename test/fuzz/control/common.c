#include "control.h"

static int supply_nothing(const char *name, struct kw_error *err)
{
	return 0;
}

void control_prepare(void)
{
	kw_log_set_level(KW_LOG_STDERR, KW_LOG_ERROR);
	kw_rpc_set_supplier(supply_nothing);
	json_object_seed(1);
}

void require_explanation(const struct kw_error *err)
{
	fuzz_require(err->code < 0 && err->message[0] != '\0');
}

void require_success(bool went_well, const struct kw_error *err)
{
	if (!went_well)
		fprintf(stderr, "%s\n", err->message);
	fuzz_require(went_well);
}

void require_equal(const json_t *one, const json_t *other)
{
	bool are_equal = json_equal(one, other);

	if (!are_equal)
		fprintf(stderr, "%s\n%s\n", kw_json_dump(one, JSON_ENCODE_ANY),
			kw_json_dump(other, JSON_ENCODE_ANY));
	fuzz_require(are_equal);
}

json_t *parse_quoted(const char *text)
{
	char *plain = strdup(text);

	for (char *quote = plain; (quote = strchr(quote, '\''));)
		*quote = '"';

	json_t *value = json_loads(plain, 0, NULL);

	fuzz_require(value);
	free(plain);
	return value;
}

char *text_of(const uint8_t *data, size_t size)
{
	char *text = calloc(size + 1, 1);

	if (size > 0)
		memcpy(text, data, size);
	return text;
}

char *seal_reservations(json_t *file)
{
	json_t *sum = json_object_get(file, "crc32c");

	if (json_is_integer(sum) && json_integer_value(sum) == 0) {
		json_object_del(file, "crc32c");

		char *text = json_dumps(file, JSON_COMPACT | JSON_SORT_KEYS);

		json_object_set_new(file, "crc32c", json_integer(kw_crc32c(text, strlen(text))));
		free(text);
	}
	return kw_json_dump(file, JSON_COMPACT | JSON_ENCODE_ANY);
}

/* The rules of reservations, and their text. */
#include "reservation/file.h"
#include "unit.h"

#include <stdio.h>

#define HOSTS 5
#define KEYS 4
#define DISK "11111111-2222-3333-4444-555555555555"
#define HOST_1 "01000000-0000-0000-0000-000000000000"

static struct kw_reservation_effects effects;

static struct kw_registrant_id host(unsigned int number)
{
	return (struct kw_registrant_id){{number}};
}

static uint64_t key_of(const struct kw_reservation *state, struct kw_registrant_id id)
{
	const struct kw_registrant *registrant = kw_reservation_find(state, &id);

	return registrant ? registrant->key : 0;
}

static enum kw_reservation_verdict ask(struct kw_reservation *state, unsigned int sender,
				       enum kw_reservation_action action, uint8_t type,
				       uint64_t other_key)
{
	const struct kw_reservation_request request = {
		.action = action,
		.sender = host(sender),
		.key = key_of(state, host(sender)),
		.other_key = other_key,
		.type = type,
	};

	return kw_reservation_apply(state, &request, &effects);
}

/* Hosts 1 to 3 have their number as their key, host 4 shares the first's, and the first holds. */
static struct kw_reservation reserved(uint8_t type)
{
	struct kw_reservation state = {0};

	for (unsigned int i = 1; i <= 4; i++)
		assert_int_equal(ask(&state, i, KW_RESERVATION_REGISTER, 0, i == 4 ? 1 : i), 0);
	if (type != KW_NOT_RESERVED)
		assert_int_equal(ask(&state, 1, KW_RESERVATION_ACQUIRE, type, 0), 0);
	return state;
}

/* For each of hosts 1 to 4: Holder, registrant or neither, and then its notice, if any. */
static void summarize(const struct kw_reservation *state, char text[9])
{
	for (size_t i = 0; i < 4; i++) {
		struct kw_registrant_id id = host(i + 1);
		int standing =
			!!kw_reservation_find(state, &id) + kw_reservation_is_held_by(state, &id);

		text[2 * i] = "-rH"[standing];
		text[2 * i + 1] = ' ';
	}
	for (unsigned int i = 0; i < effects.count; i++) {
		const struct kw_reservation_effect *effect = &effects.list[i];

		text[2 * effect->id.bytes[0] - 1] = "0123A"[effect->abort ? 4 : effect->notice];
	}
	text[8] = '\0';
}

static void each_request_has_the_specified_outcome(void **unused)
{
	static const struct {
		uint8_t held;
		unsigned int sender;
		enum kw_reservation_action action;
		uint8_t type;
		uint64_t other_key;
		enum kw_reservation_verdict verdict;
		uint8_t held_after;
		const char *outcome;
	} cases[] = {
		{1, 1, KW_RESERVATION_REGISTER, 0, 1, KW_RESERVATION_DONE, 1, "H r r r "},
		{1, 1, KW_RESERVATION_REGISTER, 0, 9, KW_RESERVATION_CONFLICT, 1, "H r r r "},
		{1, 1, KW_RESERVATION_REPLACE_KEY, 0, 9, KW_RESERVATION_DONE, 1, "H r r r "},
		{1, 5, KW_RESERVATION_REPLACE_KEY, 0, 9, KW_RESERVATION_CONFLICT, 1, "H r r r "},
		{2, 1, KW_RESERVATION_UNREGISTER, 0, 0, KW_RESERVATION_DONE, 0, "- r r r "},
		{3, 1, KW_RESERVATION_UNREGISTER, 0, 0, KW_RESERVATION_DONE, 0, "- r2r2r2"},
		{3, 2, KW_RESERVATION_UNREGISTER, 0, 0, KW_RESERVATION_DONE, 3, "H - r r "},
		{5, 1, KW_RESERVATION_UNREGISTER, 0, 0, KW_RESERVATION_DONE, 5, "- H H H "},
		{0, 1, KW_RESERVATION_ACQUIRE, 7, 0, KW_RESERVATION_BAD_TYPE, 0, "r r r r "},
		{0, 5, KW_RESERVATION_ACQUIRE, 1, 0, KW_RESERVATION_CONFLICT, 0, "r r r r "},
		{1, 1, KW_RESERVATION_ACQUIRE, 1, 0, KW_RESERVATION_DONE, 1, "H r r r "},
		{1, 1, KW_RESERVATION_ACQUIRE, 2, 0, KW_RESERVATION_CONFLICT, 1, "H r r r "},
		{1, 4, KW_RESERVATION_ACQUIRE, 1, 0, KW_RESERVATION_CONFLICT, 1, "H r r r "},
		{6, 2, KW_RESERVATION_ACQUIRE, 6, 0, KW_RESERVATION_DONE, 6, "H H H H "},
		{1, 2, KW_RESERVATION_RELEASE, 1, 0, KW_RESERVATION_DONE, 1, "H r r r "},
		{1, 1, KW_RESERVATION_RELEASE, 2, 0, KW_RESERVATION_BAD_TYPE, 1, "H r r r "},
		{2, 1, KW_RESERVATION_RELEASE, 2, 0, KW_RESERVATION_DONE, 0, "r r r r "},
		{4, 1, KW_RESERVATION_RELEASE, 4, 0, KW_RESERVATION_DONE, 0, "r r2r2r2"},
		{5, 2, KW_RESERVATION_RELEASE, 5, 0, KW_RESERVATION_DONE, 0, "r2r r2r2"},
		{1, 2, KW_RESERVATION_CLEAR, 0, 0, KW_RESERVATION_DONE, 0, "-3- -3-3"},
		{0, 2, KW_RESERVATION_PREEMPT, 1, 1, KW_RESERVATION_DONE, 0, "-1r r -1"},
		{1, 2, KW_RESERVATION_PREEMPT, 1, 1, KW_RESERVATION_DONE, 1, "-1H r -1"},
		{1, 2, KW_RESERVATION_PREEMPT_AND_ABORT, 2, 1, KW_RESERVATION_DONE, 2, "-AH r2-A"},
		{1, 1, KW_RESERVATION_PREEMPT, 3, 1, KW_RESERVATION_DONE, 3, "H r2r2-1"},
		{1, 1, KW_RESERVATION_PREEMPT, 2, 3, KW_RESERVATION_DONE, 1, "H r -1r "},
		{1, 2, KW_RESERVATION_PREEMPT, 1, 0, KW_RESERVATION_BAD_KEY, 1, "H r r r "},
		{1, 2, KW_RESERVATION_PREEMPT, 1, 9, KW_RESERVATION_CONFLICT, 1, "H r r r "},
		{5, 2, KW_RESERVATION_PREEMPT, 2, 0, KW_RESERVATION_DONE, 2, "-1H -1-1"},
		{5, 2, KW_RESERVATION_PREEMPT, 2, 1, KW_RESERVATION_DONE, 5, "-1H H -1"},
	};

	for (size_t i = 0; i < KW_COUNT_OF(cases); i++) {
		struct kw_reservation state = reserved(cases[i].held);
		enum kw_reservation_verdict verdict = ask(&state, cases[i].sender, cases[i].action,
							  cases[i].type, cases[i].other_key);
		char outcome[9];

		summarize(&state, outcome);
		if (verdict != cases[i].verdict || state.type != cases[i].held_after ||
		    strcmp(outcome, cases[i].outcome) != 0)
			fail_msg("case %zu: verdict %d, type %d, '%s'", i, verdict, state.type,
				 outcome);
	}
}

static void registrants_are_bounded(void **unused)
{
	struct kw_reservation state = {0};

	for (unsigned int i = 1; i <= KW_MAX_REGISTRANTS; i++)
		assert_int_equal(ask(&state, i, KW_RESERVATION_REGISTER, 0, i),
				 KW_RESERVATION_DONE);
	assert_int_equal(ask(&state, 0, KW_RESERVATION_REGISTER, 0, 1), KW_RESERVATION_FULL);
	assert_int_equal(ask(&state, 1, KW_RESERVATION_CLEAR, 0, 0), KW_RESERVATION_DONE);
	assert_int_equal(effects.count, KW_MAX_REGISTRANTS - 1);
}

static struct kw_reservation_request random_request(uint64_t *generator,
						    const struct kw_reservation *state)
{
	struct kw_reservation_request request = {0};

	request.action =
		random_below(generator, KW_RESERVATION_ACTIONS + 3) % KW_RESERVATION_ACTIONS;
	request.sender = host(1 + random_below(generator, HOSTS));
	request.key = key_of(state, request.sender) + (random_below(generator, 8) == 0);
	/* Zero, and three that need all 64 bits. */
	request.other_key = -(uint64_t)random_below(generator, KEYS);
	request.ignore_key = random_below(generator, 4) == 0;
	request.type = random_below(generator, KW_RESERVATION_TYPES + 1);
	return request;
}

static void check_consequences(const struct kw_reservation *before,
			       const struct kw_reservation *after,
			       const struct kw_reservation_request *request)
{
	for (unsigned int i = 1; i <= HOSTS; i++) {
		struct kw_registrant_id id = host(i);
		bool was = kw_reservation_find(before, &id);
		bool is = kw_reservation_find(after, &id);
		unsigned int told = 0;
		bool told_of_removal = false;

		for (unsigned int j = 0; j < effects.count; j++) {
			if (!kw_same_registrant(&effects.list[j].id, &id))
				continue;
			told++;
			told_of_removal = effects.list[j].notice != KW_NOTICE_RESERVATION_RELEASED;
		}
		if (kw_same_registrant(&id, &request->sender)) {
			assert_int_equal(told, 0);
			continue;
		}
		assert_true(told <= was && is <= was);
		assert_int_equal(told_of_removal, was && !is);
		assert_true(!is || key_of(before, id) == key_of(after, id));
		assert_true(is || after->type == KW_NOT_RESERVED ||
			    !kw_reservation_allows(after, &id, true));
	}
}

/* Decoding also refuses a state that is not consistent. */
static void check_round_trip(const struct kw_reservation *state)
{
	struct kw_saved_reservation saved = {.disk_uuid = {1}, .state = *state};
	struct kw_saved_reservation loaded;
	struct kw_error err;
	char *text = kw_reservation_encode(&saved);

	if (kw_reservation_decode(&loaded, text, strlen(text), &err) < 0)
		fail_msg("%s: %s", err.message, text);
	assert_memory_equal(&loaded, &saved, sizeof(saved));
	free(text);
}

static void any_history_keeps_the_invariants(void **unused)
{
	struct kw_reservation state = {.persists = true};
	uint64_t generator = random_seed();
	unsigned int types_seen = 0;

	for (int step = 0; step < 10000; step++) {
		const struct kw_reservation before = state;
		struct kw_reservation_request request = random_request(&generator, &state);
		bool counts = request.action != KW_RESERVATION_ACQUIRE &&
			      request.action != KW_RESERVATION_RELEASE;

		if (kw_reservation_apply(&state, &request, &effects) != KW_RESERVATION_DONE) {
			assert_memory_equal(&state, &before, sizeof(state));
			assert_int_equal(effects.count, 0);
			continue;
		}
		assert_int_equal(state.generation, before.generation + counts);
		assert_true(request.action <= KW_RESERVATION_REPLACE_KEY ||
			    (kw_reservation_find(&before, &request.sender) &&
			     key_of(&before, request.sender) == request.key));
		check_consequences(&before, &state, &request);
		check_round_trip(&state);
		types_seen |= 1U << state.type;
	}
	assert_int_equal(types_seen, (1U << KW_RESERVATION_TYPES) - 1);
}

static void damage_never_passes_for_another_state(void **unused)
{
	struct kw_saved_reservation saved = {.disk_uuid = {1}, .state = reserved(3)};
	struct kw_saved_reservation loaded;
	struct kw_error err;

	saved.state.persists = true;
	char *text = kw_reservation_encode(&saved);
	size_t length = strlen(text);

	for (size_t bit = 0; bit < 8 * length; bit++) {
		((uint8_t *)text)[bit / 8] ^= 1U << bit % 8;
		if (kw_reservation_decode(&loaded, text, length, &err) == 0)
			assert_memory_equal(&loaded, &saved, sizeof(saved));
		((uint8_t *)text)[bit / 8] ^= 1U << bit % 8;
	}
	for (size_t cut = 1; cut < length; cut++)
		assert_int_equal(kw_reservation_decode(&loaded, text, cut, &err), -1);
	free(text);
}

static void names_are_kept_as_far_as_json_allows(void **unused)
{
	struct kw_saved_reservation saved = {
		.disk_uuid = {1},
		.state = reserved(3),
		.names = {{"\"\\\x01\xc3\xa9 12345678901234567890", 65535, true}, {"a\xff", 1}},
	};
	struct kw_saved_reservation loaded;
	struct kw_error err;

	saved.state.persists = true;
	char *text = kw_reservation_encode(&saved);

	assert_int_equal(kw_reservation_decode(&loaded, text, strlen(text), &err), 0);
	saved.names[1].initiator[1] = '?';
	assert_memory_equal(&loaded, &saved, sizeof(saved));
	free(text);
}

static int decode_spdks(struct kw_saved_reservation *saved, const char *holder, const char *key,
			struct kw_error *err)
{
	char text[512];
	int length = snprintf(text, sizeof(text),
			      "{\"ptpl\":true,\"rtype\":2,\"crkey\":%s,\"bdev_uuid\":\"" DISK
			      "\",\"holder_uuid\":\"%s\",\"registrants\":"
			      "[{\"rkey\":%s,\"host_uuid\":\"" HOST_1 "\"}]}",
			      key, holder, key);

	return kw_reservation_decode(saved, text, length, err);
}

static void spdks_format_is_read(void **unused)
{
	struct kw_registrant_id first = host(1);
	struct kw_saved_reservation saved;
	struct kw_error err;

	assert_int_equal(decode_spdks(&saved, HOST_1, "18446744073709551615", &err), 0);
	assert_int_equal(saved.state.type, KW_EXCLUSIVE_ACCESS);
	assert_true(kw_reservation_is_held_by(&saved.state, &first));
	assert_true(key_of(&saved.state, first) == UINT64_MAX);
	assert_int_equal(decode_spdks(&saved, HOST_1, "18446744073709551616", &err), -1);
	assert_int_equal(decode_spdks(&saved, HOST_1, "-1", &err), -1);
	assert_int_equal(decode_spdks(&saved, DISK, "7", &err), -1);
	assert_contains(err.message, "the holder is not a registrant");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_request_has_the_specified_outcome),
		cmocka_unit_test(registrants_are_bounded),
		cmocka_unit_test(any_history_keeps_the_invariants),
		cmocka_unit_test(names_are_kept_as_far_as_json_allows),
		cmocka_unit_test(damage_never_passes_for_another_state),
		cmocka_unit_test(spdks_format_is_read),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

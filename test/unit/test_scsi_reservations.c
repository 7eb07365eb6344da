/* Reservations as SCSI initiators on two reactors see them. */
#include "scsi_user.h"

#include <stdio.h>

#define BAD_CDB 0x052400
#define BAD_LIST 0x052600
#define RELEASED 0x062a04

enum {
	READ_KEYS,
	READ_RESERVATION,
	REPORT_CAPABILITIES,
	READ_FULL_STATUS
};

static uint32_t reserve_in(uint8_t action)
{
	return ask(CDB(0x5e, action, [7] = BE16(65535)), 65535);
}

static uint32_t move_block(struct initiator *initiator, bool writes)
{
	return run_on(initiator, 0, CDB_10(writes ? 0x2a : 0x28, 0, 0, 1),
		      writes ? KW_SCSI_DATA_OUT : KW_SCSI_DATA_IN, reply, BLOCK);
}

static void assert_access(struct initiator *initiator, bool reads, bool writes)
{
	assert_int_equal(test_ready(initiator, 0), 0);
	assert_int_equal(move_block(initiator, false), reads ? 0 : CONFLICT);
	assert_int_equal(run_on(initiator, 0, CDB(0x1a, 0, 0x3f), KW_SCSI_NO_DATA, NULL, 0),
			 reads ? 0 : CONFLICT);
	assert_int_equal(move_block(initiator, true), writes ? 0 : CONFLICT);
	assert_int_equal(run_on(initiator, 0, CDB(0x35), KW_SCSI_NO_DATA, NULL, 0),
			 writes ? 0 : CONFLICT);
	assert_int_equal(run_on(initiator, 0, CDB(0x1b), KW_SCSI_NO_DATA, NULL, 0),
			 writes ? 0 : CONFLICT);
}

static void test_whom_each_type_admits(void **state)
{
	static const uint8_t types[] = {1, 3, 5, 6, 7, 8};

	serve("Ram");
	assert_int_equal(reserve_out(&first, REGISTER, 0, 0, 1), 0);
	for (size_t i = 0; i < sizeof(types); i++) {
		bool anyone_reads = i % 2 == 0;
		bool admits_registrants = types[i] >= 5;

		assert_int_equal(reserve_out(&first, RESERVE, types[i], 1, 0), 0);
		assert_int_equal(reserve_in(READ_RESERVATION), 0);
		assert_bytes(&reply[4], BE32(16), BE64(types[i] < 7), BE32(0), 0, types[i], 0, 0,
			     0xee);
		assert_access(&first, true, true);
		assert_access(&second, anyone_reads, false);
		assert_int_equal(reserve_out(&second, REGISTER, 0, 0, 2), 0);
		assert_access(&second, anyone_reads || admits_registrants, admits_registrants);
		assert_int_equal(reserve_out(&first, RELEASE, types[(i + 1) % 6], 1, 0), 0x052604);
		assert_int_equal(reserve_out(&first, RELEASE, types[i], 1, 0), 0);
		assert_int_equal(test_ready(&second, 0), admits_registrants ? RELEASED : 0);
		assert_int_equal(reserve_out(&second, REGISTER, 0, 2, 0), 0);
		assert_access(&second, true, true);
	}
}

static void test_keys_and_bad_requests(void **state)
{
	serve("Ram");
	assert_int_equal(reserve_in(REPORT_CAPABILITIES), 0);
	assert_bytes(reply, 0, 8, 0x14, 0xb0, 0xea, 0x01, 0, 0, 0xee);
	assert_int_equal(reserve_out(&first, REGISTER, 0, 5, 1), CONFLICT);
	assert_int_equal(reserve_out(&first, REGISTER, 0, 0, 0), 0);
	assert_int_equal(reserve_out(&first, RESERVE, 1, 0, 0), CONFLICT);
	for (uint8_t flag = 0x01; flag <= 0x08; flag *= 2)
		assert_int_equal(give(RESERVE_OUT(REGISTER, 0), BYTES([20] = flag, [23] = 0), 24),
				 flag & 0x06 ? 0 : BAD_LIST);
	assert_int_equal(give(CDB(0x5f, [8] = 23), KEYS(0, 1), 23), 0x051a00);
	register_both();
	assert_int_equal(reserve_out(&first, REGISTER, 0, 0, 1), CONFLICT);
	assert_int_equal(reserve_out(&first, REGISTER, 0, 1, 3), 0);
	assert_int_equal(reserve_out(&second, REGISTER_AND_IGNORE, 0, 9, 4), 0);
	assert_int_equal(reserve_out(&first, RESERVE, 2, 3, 0), BAD_CDB);
	assert_int_equal(reserve_out(&first, RESERVE, 0x11, 3, 0), BAD_CDB);
	assert_int_equal(reserve_out(&first, 7, 1, 3, 0), BAD_CDB);
	assert_int_equal(reserve_in(READ_KEYS), 0);
	assert_bytes(reply, BE32(4), BE32(16), BE64(3), BE64(4), 0xee);
}

static void test_preempting_and_clearing_tell_the_others(void **state)
{
	struct command ready;

	serve("Ram");
	register_both();
	assert_int_equal(reserve_out(&second, RESERVE, 3, 2, 0), 0);
	describe(&ready, &second, CDB_10(0x2a, 0, 0, 1), KW_SCSI_DATA_OUT, reply, BLOCK);
	assert_int_equal(step(&ready, kw_scsi_parse), KW_SCSI_READY);
	assert_int_equal(reserve_out(&first, PREEMPT, 1, 1, 0), BAD_LIST);
	assert_int_equal(reserve_out(&first, PREEMPT, 1, 1, 7), CONFLICT);
	assert_int_equal(reserve_out(&first, PREEMPT, 1, 1, 2), 0);
	step(&ready, kw_scsi_execute);
	assert_int_equal(finish(&ready), CONFLICT);
	assert_int_equal(move_block(&second, true), 0x062a05);
	assert_access(&second, true, false);
	assert_int_equal(reserve_out(&second, REGISTER, 0, 0, 2), 0);
	assert_int_equal(reserve_out(&second, CLEAR, 0, 2, 0), 0);
	assert_int_equal(test_ready(&first, 0), 0x062a03);
	assert_access(&second, true, true);
}

static void reopen_second(const char *name)
{
	close_initiator(&second);
	open_initiator(&second,
		       (struct kw_scsi_nexus_options){.initiator_port = name, .relative_port = 3});
}

static void test_a_registration_outlives_its_nexus(void **state)
{
	create_device(KW_SCSI_PROTOCOL_ISCSI, "Ram");
	reopen_second("iqn.a,i,0x01");
	assert_int_equal(reserve_out(&second, REGISTER, 0, 0, 2), 0);
	assert_int_equal(reserve_out(&second, RESERVE, 3, 2, 0), 0);
	reopen_second("iqn.a,i,0x02");
	assert_access(&second, false, false);
	assert_int_equal(reserve_in(READ_FULL_STATUS), 0);
	assert_bytes(reply, BE32(1), BE32(48), BE64(2), BE32(0), 1, 3, BE32(0), BE16(3), BE32(24),
		     0x45, 0, BE16(20));
	assert_string_equal((char *)&reply[36], "iqn.a,i,0x01");
	reopen_second("iqn.a,i,0x01");
	assert_access(&second, true, true);
}

static void test_the_most_registrants_with_the_longest_names(void **state)
{
	char name[KW_SCSI_NAME_MAX + 1];

	create_device(KW_SCSI_PROTOCOL_ISCSI, "Ram");
	for (int i = 0; i <= 128; i++) {
		snprintf(name, sizeof(name), "%0*d", KW_SCSI_NAME_MAX, i);
		reopen_second(name);
		assert_int_equal(reserve_out(&second, REGISTER, 0, 0, 2), i < 128 ? 0 : 0x055504);
	}
	assert_int_equal(reserve_in(READ_FULL_STATUS), 0);
	assert_int_equal(last.task.transferred, 8 + 128 * 280);
	assert_string_equal((char *)&reply[last.task.transferred - 5], "0127");
}

static void test_reserve_and_release(void **state)
{
	serve("Ram");
	assert_int_equal(run(CDB(0x56, 0x10)), BAD_CDB);
	assert_int_equal(run(CDB(0x16)), 0);
	assert_int_equal(run(CDB(0x56)), 0);
	assert_access(&first, true, true);
	assert_int_equal(reserve_in(READ_KEYS), CONFLICT);
	assert_int_equal(reserve_out(&second, REGISTER, 0, 0, 2), CONFLICT);
	assert_int_equal(run_second(CDB(0x16)), CONFLICT);
	assert_int_equal(run_second(CDB(0x17)), 0);
	assert_int_equal(run_second(CDB(0x12)), 0);
	assert_int_equal(move_block(&second, false), CONFLICT);
	assert_int_equal(run(CDB(0x57)), 0);
	assert_int_equal(run_second(CDB(0x16)), 0);
	reopen_second("second");
	register_both();
	assert_int_equal(run(CDB(0x16)), CONFLICT);
	assert_int_equal(reserve_out(&first, RESERVE, 1, 1, 0), 0);
	assert_int_equal(run(CDB(0x16)), 0);
	assert_int_equal(run(CDB(0x17)), 0);
	assert_int_equal(run_second(CDB(0x17)), CONFLICT);
	assert_access(&second, true, false);
}

static sem_t reset_done;

static void on_reset(struct kw_scsi_tmf *tmf)
{
	sem_post(&reset_done);
}

static void start_reset(void *tmf)
{
	assert_int_equal(kw_scsi_manage(tmf), KW_SCSI_PENDING);
}

static void reset_lun_of_second(void)
{
	struct kw_scsi_tmf tmf = {second.nexus, on_reset, .function = KW_SCSI_LUN_RESET};

	sem_init(&reset_done, 0, 0);
	kw_reactor_call(second.reactor, start_reset, &tmf);
	wait_for(&reset_done);
}

static void test_two_devices_share_the_state_of_one_bdev(void **state)
{
	struct kw_scsi_device *other = export("one", "Ram", &first);

	assert_int_equal(reserve_out(&first, REGISTER, 0, 0, 1), 0);
	assert_int_equal(reserve_out(&first, RESERVE, 3, 1, 0), 0);
	export("two", "Ram", &second);
	assert_access(&second, false, false);
	assert_int_equal(reserve_out(&second, REGISTER, 0, 0, 2), 0);
	assert_int_equal(reserve_out(&second, PREEMPT_AND_ABORT, 1, 2, 1), 0);
	assert_int_equal(test_ready(&first, 0), 0x062f00);
	assert_int_equal(test_ready(&first, 0), 0x062a05);
	assert_access(&first, true, false);
	assert_int_equal(reserve_out(&second, CLEAR, 0, 2, 0), 0);
	assert_int_equal(run(CDB(0x16)), 0);
	assert_int_equal(test_ready(&second, 0), CONFLICT);
	destroy(other);
	assert_access(&second, true, true);
}

static void test_a_reset_through_another_device_tells_the_holder(void **state)
{
	struct kw_scsi_device *other = export("one", "Ram", &first);

	export("two", "Ram", &second);
	assert_int_equal(run(CDB(0x16)), 0);
	reset_lun_of_second();
	assert_int_equal(test_ready(&first, 0), 0x062903);
	assert_int_equal(test_ready(&second, 0), 0x062903);
	assert_access(&second, true, true);
	destroy(other);
}

static void test_of_two_who_preempt_each_other_one_wins(void **state)
{
	const uint8_t *keys[] = {KEYS(1, 2), KEYS(2, 1)};
	struct initiator *initiators[] = {&first, &second};
	struct command commands[2];

	serve("Ram");
	for (int round = 0; round < 50; round++) {
		register_both();
		for (int i = 0; i < 2; i++)
			describe(&commands[i], initiators[i], RESERVE_OUT(PREEMPT_AND_ABORT, 1),
				 KW_SCSI_DATA_OUT, (void *)keys[i], 24);
		step(&commands[round % 2], kw_scsi_submit);
		step(&commands[1 - round % 2], kw_scsi_submit);
		bool first_won = finish(&commands[0]) == 0;

		assert_int_equal(finish(&commands[1]) == 0, !first_won);
		assert_int_equal(reserve_out(initiators[!first_won], CLEAR, 0, 2 - first_won, 0),
				 0);
		for (int attentions = 2; attentions > 0; attentions--)
			test_ready(initiators[first_won], 0);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scsi_test(test_whom_each_type_admits),
		scsi_test(test_keys_and_bad_requests),
		scsi_test(test_preempting_and_clearing_tell_the_others),
		scsi_test(test_a_registration_outlives_its_nexus),
		scsi_test(test_the_most_registrants_with_the_longest_names),
		scsi_test(test_reserve_and_release),
		scsi_test(test_two_devices_share_the_state_of_one_bdev),
		scsi_test(test_a_reset_through_another_device_tells_the_holder),
		scsi_test(test_of_two_who_preempt_each_other_one_wins),
	};

	return cmocka_run_group_tests(tests, start_runtime, stop_reactors);
}

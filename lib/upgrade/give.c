/* The predecessor's side. All of it runs in the handler of the successor's call. */
#include "handover/steps.h"
#include "reactor/reactor.h"
#include "upgrade/upgrade.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CALLS_TIMEOUT_MS 5000
#define OFFER_TIMEOUT_MS 10000
/* Mapping RAM disks and attaching to peers can take long. Hosts are served meanwhile. */
#define READY_TIMEOUT_MS 300000
/* For sending the state and for the answer together, since hosts wait during both. */
#define COMMIT_TIMEOUT_MS 2000

static kw_upgrade_check_fn *_Atomic check_successor; /* NULL until upgrades are allowed. */
static atomic_bool forbidden;
static pthread_mutex_t under_way = PTHREAD_MUTEX_INITIALIZER;

struct giving {
	struct kw_channel channel;
	pid_t successor;
	uint64_t generation; /* Of the configuration that was offered. */
	uint64_t state_ready_at_us;
};

void kw_upgrade_allow(kw_upgrade_check_fn *check)
{
	check_successor = check;
}

void kw_upgrade_forbid(void)
{
	forbidden = true;
	if (pthread_mutex_trylock(&under_way) != 0) {
		kw_log(KW_LOG_NOTICE, "Waiting for the upgrade to end before stopping");
		pthread_mutex_lock(&under_way);
	}
	pthread_mutex_unlock(&under_way);
}

/* As text, because the configuration has numbers that only its own reader takes. */
static json_t *put_configuration(struct kw_parcel *parcel, struct kw_error *err)
{
	char *text = kw_config_save(err);
	json_t *reference = text ? kw_parcel_put_bytes(parcel, text, strlen(text)) : NULL;

	free(text);
	return reference;
}

static int make_offer(struct kw_parcel *parcel, int process_fd, struct kw_error *err)
{
	json_t *parts = kw_parts_offer(err);
	json_t *descriptors = parts ? kw_handover_offer_descriptors(parcel, err) : NULL;
	json_t *configuration = descriptors ? put_configuration(parcel, err) : NULL;
	json_t *process = process_fd < 0 ? NULL : kw_parcel_put_descriptor(parcel, process_fd);

	parcel->content = json_pack("{ss si so* so so so}", "release", KW_VERSION, "process",
				    getpid(), "process_fd", process, "parts", parts, "descriptors",
				    descriptors, "configuration", configuration);
	return parcel->content ? 0 : -1;
}

static int offer(struct giving *giving, struct kw_error *err)
{
	struct kw_parcel parcel = {0};
	int process_fd = (int)syscall(SYS_pidfd_open, getpid(), 0);
	int status = make_offer(&parcel, process_fd, err);

	giving->generation = kw_record_generation();
	if (status == 0)
		status = kw_channel_send_offer(&giving->channel, &parcel, OFFER_TIMEOUT_MS, err);
	if (process_fd >= 0)
		close(process_fd);
	kw_parcel_release(&parcel);
	return status;
}

static int receive(struct giving *giving, enum kw_message_kind kind, uint32_t timeout_ms,
		   struct kw_error *err)
{
	struct kw_parcel parcel;
	int status = kw_channel_receive(&giving->channel, kind, &parcel, timeout_ms, err);

	kw_parcel_release(&parcel);
	return status;
}

static int await_readiness(struct giving *giving, struct kw_error *err)
{
	kw_control_unlock();

	int status = receive(giving, KW_MESSAGE_READY, READY_TIMEOUT_MS, err);

	kw_control_lock();
	return status;
}

/* After each step that waits. No call can change the configuration, but a disk can vanish. */
static int check_still_wanted(const struct giving *giving, struct kw_error *err)
{
	if (forbidden)
		return kw_fail(err, -ECANCELED, "a signal told the process to stop");
	if (kw_record_generation() == giving->generation)
		return 0;
	return kw_fail(err, -EAGAIN, "the configuration changed meanwhile; try again");
}

static int send_state(struct giving *giving, uint64_t paused_at_us, struct kw_error *err)
{
	struct kw_parcel parcel = {0};
	json_t *parts = kw_parts_pack(&parcel, err);
	int status = -1;

	parcel.content = json_pack("{so so sI}", "parts", parts, "remarks", kw_parts_remarks(),
				   "paused_at_us", (json_int_t)paused_at_us);
	giving->state_ready_at_us = kw_channel_now_us();
	if (parcel.content)
		status = kw_channel_send(&giving->channel, KW_MESSAGE_STATE, &parcel,
					 COMMIT_TIMEOUT_MS, err);
	kw_parcel_release(&parcel);
	return status;
}

/*
 * The successor starts if, and only if, its send succeeds. Once we have shut our reading side,
 * such a message is either in the socket or can never be, so the two sides always agree.
 */
static int await_commit(struct giving *giving, struct kw_error *err)
{
	struct kw_error late;
	bool was_silent = kw_channel_wait_from(&giving->channel, giving->state_ready_at_us,
					       COMMIT_TIMEOUT_MS, err) < 0;

	if (was_silent)
		shutdown(giving->channel.fd, SHUT_RD);
	return receive(giving, KW_MESSAGE_COMMIT, COMMIT_TIMEOUT_MS, was_silent ? &late : err);
}

static int pause_and_pass(struct giving *giving, struct kw_error *err)
{
	if (check_still_wanted(giving, err) < 0 || kw_parts_wind_down(err) < 0 ||
	    check_still_wanted(giving, err) < 0)
		return -1;

	uint64_t paused_at_us = kw_channel_now_us();

	if (kw_parts_pause(err) < 0 || check_still_wanted(giving, err) < 0 ||
	    send_state(giving, paused_at_us, err) < 0)
		return -1;
	return await_commit(giving, err);
}

/* Returns only if this process is to carry on. */
static void give(struct giving *giving, struct kw_error *err)
{
	if (offer(giving, err) < 0 || await_readiness(giving, err) < 0)
		return;
	if (pause_and_pass(giving, err) < 0) {
		/* Whatever the successor makes of a state that was cut short, it cannot commit. */
		shutdown(giving->channel.fd, SHUT_RD);
		kw_parts_resume();
		return;
	}
	kw_log(KW_LOG_NOTICE, "Process %d has taken over; exiting", giving->successor);
	kw_parts_let_go(giving->successor);
	kw_log_flush();
	/* A shutdown would close what is now the successor's. */
	_exit(EXIT_SUCCESS);
}

static int check_version(const struct kw_args *args, struct kw_error *err)
{
	json_t *version;
	size_t index;

	json_array_foreach(kw_arg_json(args, "versions"), index, version) {
		if (json_integer_value(version) == KW_HANDOVER_VERSION)
			return 0;
	}
	return kw_fail(err, -EPROTONOSUPPORT,
		       "versions lacks %d, in which Keelway %s hands over; use that release or a "
		       "later one",
		       KW_HANDOVER_VERSION, KW_VERSION);
}

static void converse(struct giving *giving, struct kw_error *err)
{
	kw_log(KW_LOG_NOTICE, "Process %d asks to take over", giving->successor);
	kw_rpc_take_connection();
	if (kw_rpc_exclude_others(CALLS_TIMEOUT_MS, err) == 0) {
		give(giving, err);
		kw_rpc_admit_others();
	}
	kw_log(KW_LOG_WARNING, "Carrying on, because the upgrade failed: %s", err->message);
	kw_channel_send_failure(&giving->channel, err);
	shutdown(giving->channel.fd, SHUT_RDWR);
}

static json_t *hand_over(const struct kw_args *args, struct kw_error *err)
{
	struct giving giving = {
		.channel = {kw_rpc_client_socket(), "the new process", &forbidden},
	};

	if (!check_successor || giving.channel.fd < 0)
		return kw_rpc_fail(err, -ENOTSUP,
				   "only nvmf_tgt hands over, and only to a client of its socket");
	if (kw_channel_check_peer(&giving.channel, &giving.successor, err) < 0 ||
	    check_successor(giving.successor, err) < 0 || check_version(args, err) < 0)
		return NULL;
	if (pthread_mutex_trylock(&under_way) != 0)
		return kw_rpc_fail(err, -EBUSY, "another upgrade is under way");
	if (forbidden)
		kw_error_set(err, -ECANCELED, "the target is shutting down");
	else
		converse(&giving, err);
	pthread_mutex_unlock(&under_way);
	return NULL;
}

static const struct kw_rpc_param hand_over_params[] = {
	{"versions", KW_PARAM_UINTS, "wire", "The versions of the hand-over that the caller reads",
	 .required = true},
	{0},
};

static const struct kw_rpc_method upgrade_methods[] = {
	{
		.name = KW_UPGRADE_METHOD,
		.help = "Hand everything to the caller, and exit. Only for nvmf_tgt --takeover",
		.result = "None: the connection carries the hand-over",
		.params = hand_over_params,
		.is_read_only = true,
		.handler = hand_over,
	},
};

KW_RPC_REGISTER(upgrade_methods)

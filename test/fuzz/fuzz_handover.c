/*
 * An input is a message as it is on the socket, or a JSON object with any of these:
 *   parts   what the predecessor packed, with bytes written as fill_parcel() takes them
 *   offers  what it offered, in place of what this target's own parts would
 *   path    its offer of an NVMe path, which stays dormant; parts.nvme is then of that path
 *   hosts   the bytes that each connection's host sends after the upgrade
 */
#include "bdev/nvme/module.h"
#include "config/kept.h"
#include "config/state.h"
#include "control/successor.h"
#include "nvmf/auth.h"
#include "nvmf/handover/handover.h"
#include "one_thread.h"

#include <sys/socket.h>
#include <unistd.h>

#define MOST_SOCKETS 8

static json_t *own_offers;
static json_t *attach_params;
static char path_key[64];

static void settle(void)
{
	kw_control_unlock();
	one_thread_settle();
	kw_control_lock();
}

/* Hosts */

struct hosts {
	size_t count;
	int fds[MOST_SOCKETS];
};

/* The parcel's descriptors become the other ends. */
static void connect_hosts(struct hosts *hosts, struct kw_parcel *parcel, size_t count)
{
	hosts->count = KW_MIN(count, MOST_SOCKETS);
	parcel->descriptor_count = 0;
	parcel->owns_descriptors = true;
	for (size_t i = 0; i < hosts->count; i++) {
		int ends[2];

		fuzz_require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
		/* The least there is, so that answers can be left half sent. */
		setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int));
		hosts->fds[i] = ends[0];
		json_decref(kw_parcel_put_descriptor(parcel, ends[1]));
	}
}

static void close_hosts(const struct hosts *hosts)
{
	for (size_t i = 0; i < hosts->count; i++)
		close(hosts->fds[i]);
}

static bool has_no_queues(void)
{
	return kw_target.queues_in_use == 0;
}

/* From the last to the first, which in the seeds is an admin queue and would end the others. */
static void let_hosts_finish(const struct hosts *hosts, struct kw_parcel *parcel, json_t *sent)
{
	char answer[16 * KW_KIB];
	size_t length;

	kw_control_unlock();
	for (size_t i = hosts->count; i-- > 0;) {
		const void *bytes = kw_parcel_bytes(parcel, json_array_get(sent, i), &length);

		if (parcel->descriptors[i] >= 0)
			continue;
		if (bytes)
			send(hosts->fds[i], bytes, length, MSG_NOSIGNAL | MSG_DONTWAIT);
		do
			one_thread_settle();
		while (read(hosts->fds[i], answer, sizeof(answer)) > 0);
		shutdown(hosts->fds[i], SHUT_RDWR);
	}
	one_thread_finish(has_no_queues);
	kw_control_lock();
}

/* Calls */

static void show(const char *method, json_t *params)
{
	struct kw_error err;
	json_t *result = kw_rpc_call_locked(method, params, &err);

	require_success(result, &err);
	json_decref(result);
}

static void show_controllers(void)
{
	const struct kw_subsystem *subsystem;

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		if (TAILQ_EMPTY(&subsystem->ctrlrs))
			continue;

		json_t *params = json_pack("{ss}", "nqn", subsystem->options.nqn);

		show("nvmf_subsystem_get_controllers", params);
		show("nvmf_subsystem_get_qpairs", params);
		json_decref(params);
	}
}

/* The path leads to a socket of our own, which does not listen. */
static void prepare_path(void)
{
	union kw_address address;
	struct kw_error err;
	socklen_t size = sizeof(address.v4);
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	fuzz_require(fd >= 0 && kw_address_parse(&address, "127.0.0.1", NULL, &err) == 0);
	fuzz_require(bind(fd, &address.any, size) == 0 &&
		     getsockname(fd, &address.any, &size) == 0);
	snprintf(path_key, sizeof(path_key), "Far\nTCP\n127.0.0.1\n%u\n\n",
		 kw_address_port(&address));
	attach_params = parse_quoted("{'name': 'Far', 'trtype': 'TCP', 'traddr': '127.0.0.1',"
				     " 'subnqn': 'nqn.2016-06.io.spdk:far'}");
	json_object_set_new(attach_params, "trsvcid",
			    json_sprintf("%u", kw_address_port(&address)));
}

static void put_path(json_t *input, json_t *offers)
{
	json_t *parts = json_object_get(input, "parts");

	json_object_set_new(
		offers, "nvme",
		json_pack("{s{sO}}", "paths", path_key, json_object_get(input, "path")));
	if (json_object_get(parts, "nvme"))
		json_object_set_new(parts, "nvme",
				    json_pack("{sO}", path_key, json_object_get(parts, "nvme")));
}

static int attach_path(struct kw_error *err)
{
	json_t *result = kw_rpc_call_locked("bdev_nvme_attach_controller", attach_params, err);
	int status = result ? 0 : -1;

	json_decref(result);
	return status;
}

static void detach_path(void)
{
	struct kw_error err;

	show("bdev_get_bdevs", NULL);
	show("bdev_nvme_get_controllers", NULL);
	require_success(kw_path_detach("Far", &(struct kw_transport_id){0}, false, &err) == 0,
			&err);
}

static bool has_no_paths(void)
{
	return !kw_controller_next(NULL);
}

static void await_detach(void)
{
	kw_control_unlock();
	one_thread_finish(has_no_paths);
	kw_control_lock();
}

/* They are listed and forgotten, and never made. */
static int inherit_kept_calls(struct kw_error *err)
{
	struct kw_error cause;

	kw_control_unlock();

	int status = kw_state_inherit(err);

	kw_control_lock();
	while (kw_kept_calls_count() > 0) {
		json_t *list = kw_kept_calls_list(&cause);
		json_t *id = json_object_get(json_array_get(list, 0), "id");
		json_t *gone = kw_kept_calls_forget(json_integer_value(id), &cause);

		require_success(gone, &cause);
		json_decref(gone);
		json_decref(list);
	}
	return status;
}

/* Upgrades */

static void note_transaction(struct kw_nvmf_queue *queue, void *found)
{
	*(bool *)found |= kw_auth_is_unfinished(queue);
}

/* Leaves no content if a queue closed meanwhile, or did not come to rest. */
static void pack_again(struct kw_parcel *parcel)
{
	struct kw_error err;
	bool is_authenticating = false;

	/* A pause would wait seconds for it. */
	kw_visit_queues(note_transaction, &is_authenticating);
	if (is_authenticating)
		return;
	if (kw_parts_pause(&err) == 0)
		parcel->content = kw_parts_pack(parcel, &err);
	kw_parts_resume();
}

/* Whatever a target has taken over, the next must be able to take from it. */
static void require_takeable(struct kw_parcel *parcel)
{
	struct kw_error err;
	struct hosts hosts;

	connect_hosts(&hosts, parcel, parcel->descriptor_count);
	require_success(kw_parts_inherit(own_offers, &err) == 0, &err);
	require_success(kw_parts_unpack(parcel->content, parcel, &err) == 0, &err);
	successor_discard();
	kw_parts_start();
	close_hosts(&hosts);
}

static int unpack(json_t *input, json_t *offers, struct kw_parcel *parcel, struct kw_error *err)
{
	bool has_path = json_object_get(input, "path");

	if (has_path)
		put_path(input, offers);
	if (kw_parts_inherit(offers, err) < 0 || inherit_kept_calls(err) < 0 ||
	    (has_path && attach_path(err) < 0))
		return -1;

	int status = kw_parts_unpack(json_object_get(input, "parts"), parcel, err);

	if (has_path)
		detach_path();
	return status;
}

static void take_over(json_t *input)
{
	json_t *parts = json_object_get(input, "parts");
	json_t *queues = json_object_get(json_object_get(parts, "nvmf"), "queues");
	json_t *offers = json_deep_copy(own_offers);
	struct kw_parcel parcel = {0};
	struct kw_parcel repacked = {0};
	struct kw_error err = {0};
	struct hosts hosts;

	json_object_update_recursive(offers, json_object_get(input, "offers"));
	fill_parcel(&parcel, input);
	connect_hosts(&hosts, &parcel, json_array_size(queues) + 1);

	int status = unpack(input, offers, &parcel, &err);

	if (status < 0) {
		require_explanation(&err);
		successor_discard();
	}
	/* A path must be gone before the parts start, or it would connect. */
	if (json_object_get(input, "path"))
		await_detach();
	kw_parts_start();
	if (status == 0) {
		settle();
		show_controllers();
		pack_again(&repacked);
		let_hosts_finish(&hosts, &parcel, json_object_get(input, "hosts"));
	}
	if (status == 0 && json_object_get(parts, "bdevs"))
		show("bdev_get_iostat", NULL);
	if (repacked.content)
		require_takeable(&repacked);
	successor_reset();
	close_hosts(&hosts);
	kw_parcel_release(&repacked);
	kw_parcel_release(&parcel);
	json_decref(offers);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	control_prepare();
	one_thread_start();
	own_offers = successor_configure();
	prepare_path();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (check_frames(data, size))
		return 0;

	json_t *input = json_loadb((const char *)data, size, 0, NULL);

	kw_control_lock();
	if (json_is_object(input))
		take_over(input);
	kw_control_unlock();
	json_decref(input);
	return 0;
}

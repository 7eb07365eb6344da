#include "successor.h"
#include "../one_thread.h"
#include "nvmf/auth.h"
#include "nvmf/handover/handover.h"
#include "nvmf/tcp/tcp.h"

#include <ctype.h>

#define MOST_BYTES (20 * (size_t)KW_KIB)
#define NQN "nqn.2016-06.io.spdk:a"
#define LUN_UUID "00000000-0000-0000-0000-000000000003"

static const char *const configuration[][2] = {
	{"bdev_malloc_create", "{'name': 'Ram', 'num_blocks': 256, 'block_size': 512}"},
	{"bdev_null_create", "{'name': 'Null', 'num_blocks': 256, 'block_size': 4096}"},
	{"bdev_null_create", "{'name': 'Base', 'num_blocks': 256, 'block_size': 512}"},
	{"bdev_error_create", "{'base_name': 'Base', 'uuid': '" LUN_UUID "'}"},
	{"bdev_enable_histogram", "{'name': 'Base', 'enable': true, 'granularity': 1}"},
	{"nvmf_create_transport", "{'trtype': 'TCP', 'max_queue_depth': 16, 'max_aq_depth': 32,"
				  " 'max_io_size': 16384, 'num_shared_buffers': 8}"},
	{"nvmf_create_subsystem", "{'nqn': '" NQN "', 'allow_any_host': true, 'max_namespaces': 4,"
				  " 'ana_reporting': true}"},
	{"nvmf_subsystem_add_ns", "{'nqn': '" NQN "', 'namespace': {'bdev_name': 'Ram'}}"},
	{"nvmf_subsystem_add_ns", "{'nqn': '" NQN "', 'namespace': {'bdev_name': 'Null'}}"},
	{"iscsi_create_portal_group",
	 "{'tag': 1, 'wait': true, 'portals': [{'host': '127.0.0.1', 'port': '3260'}]}"},
	{"iscsi_create_initiator_group", "{'tag': 1, 'initiators': ['ANY'], 'netmasks': ['ANY']}"},
	{"iscsi_create_target_node",
	 "{'name': 'iqn.a', 'alias_name': '', 'queue_depth': 8, 'pg_ig_maps': [{'pg_tag': 1,"
	 " 'ig_tag': 1}], 'luns': [{'lun_id': 0, 'bdev_name': 'EE_Base'}]}"},
};

static const char untouched[] =
	"{'nvmf': {'subsystems': [{'nqn': '" NVME_DISC_SUBSYS_NAME "'}, {'nqn': '" NQN "',"
	"  'namespaces': [{'nsid': 1, 'block_size': 512, 'reservation': {'holder': '#*16'}},"
	"                 {'nsid': 2, 'block_size': 4096, 'reservation': {'holder': '#*16'}}]}]},"
	" 'scsi': {'disks': [{'persists': false, 'luns': [{'device': 'iqn.a', 'lun': 0, 'modes': "
	"0}],"
	"  'reservations': {'format': 'keelway-reservations', 'version': 1, 'crc32c': 0,"
	"   'disk': '" LUN_UUID "', 'persists': false, 'generation': 0, 'type': 0, 'holder': '',"
	"   'registrants': []}}]}}";

static json_t *reset_contents;
static struct kw_parcel reset_parcel;

/* Parcels */

static json_t *put_hex(struct kw_parcel *parcel, const char *text)
{
	static uint8_t bytes[MOST_BYTES];
	size_t length = 0;

	for (; isxdigit((unsigned char)text[0]) && text[1] && length < MOST_BYTES; text += 2)
		bytes[length++] = strtoul((char[]){text[0], text[1], '\0'}, NULL, 16);

	size_t padded = *text == '*' ? strtoul(text + 1, NULL, 10) % MOST_BYTES : length;

	if (padded > length)
		memset(bytes + length, 0, padded - length);
	return kw_parcel_put_bytes(parcel, bytes, padded);
}

/* NOLINTBEGIN(misc-no-recursion): jansson bounds the depth. */

/* A new reference to what takes the value's place. */
static json_t *put(struct kw_parcel *parcel, json_t *value)
{
	const char *text = json_string_value(value);

	if (text && text[0] == '#')
		return put_hex(parcel, text + 1);
	if (!json_object_get(value, "crc32c")) {
		fill_parcel(parcel, value);
		return json_incref(value);
	}

	char *file = seal_reservations(value);
	json_t *reference = kw_parcel_put_bytes(parcel, file, strlen(file));

	free(file);
	return reference;
}

void fill_parcel(struct kw_parcel *parcel, json_t *value)
{
	const char *key;
	json_t *member;
	size_t index;

	json_array_foreach(value, index, member)
		json_array_set_new(value, index, put(parcel, member));
	json_object_foreach(value, key, member)
		json_object_set_new(value, key, put(parcel, member));
}

/* NOLINTEND(misc-no-recursion) */

/* The target */

/* On port 0, which the method refuses, so that inputs can name it wherever the kernel puts it. */
static void listen_on_loopback(void)
{
	union kw_address address;
	struct kw_error err;

	require_success(kw_address_parse(&address, "127.0.0.1", NULL, &err) == 0, &err);
	require_success(kw_listener_add(kw_subsystem_find(NQN), kw_transport_find("TCP", &err),
					&address, false, &err) == 0,
			&err);
}

json_t *successor_configure(void)
{
	struct kw_error err;

	for (size_t i = 0; i < KW_COUNT_OF(configuration); i++)
		one_thread_rpc(configuration[i][0], "%s", configuration[i][1]);
	reset_contents = parse_quoted(untouched);
	fill_parcel(&reset_parcel, reset_contents);
	kw_control_lock();
	listen_on_loopback();

	json_t *offers = kw_parts_offer(&err);

	kw_control_unlock();
	require_success(offers, &err);
	return offers;
}

void successor_discard(void)
{
	struct kw_subsystem *subsystem;
	struct kw_nvmf_queue *queue;

	while ((queue = TAILQ_FIRST(&kw_inherited_queues))) {
		TAILQ_REMOVE(&kw_inherited_queues, queue, group_link);
		if (queue->ctrlr)
			TAILQ_REMOVE(&queue->ctrlr->queues, queue, ctrlr_link);
		kw_nvmf_queue_unplace(queue);
		kw_auth_forget(queue);
		free(kw_tcp_connection_of(queue)->legacy);
		queue->transport->ops->free_queue(queue);
	}
	kw_ctrlr_forget_unpacked();
	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link) {
		while (!TAILQ_EMPTY(&subsystem->ctrlrs))
			kw_ctrlr_free(TAILQ_FIRST(&subsystem->ctrlrs));
	}
}

void successor_reset(void)
{
	struct kw_subsystem *subsystem;
	struct kw_error err;

	TAILQ_FOREACH(subsystem, &kw_target.subsystems, link)
		fuzz_require(TAILQ_EMPTY(&subsystem->ctrlrs) && subsystem->draining == 0);
	require_success(kw_parts_unpack(reset_contents, &reset_parcel, &err) == 0, &err);
}

/*
 * The listening socket, and its way through a live upgrade. It is packed, and not kept: a successor
 * must claim every kept descriptor, but may have another address for its metrics, or none.
 */
#include "handover/handover.h"
#include "metrics/internal.h"
#include "net/net.h"

#include <errno.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

#define PART_NAME "metrics"

/* Under the control lock. */
static bool is_started;
static union kw_address address;
static char address_text[KW_ADDRESS_TEXT_SIZE];
static int listener = -1;

static int parse(const char *text, union kw_address *parsed, struct kw_error *err)
{
	const char *colon = strrchr(text, ':');
	char host[NI_MAXHOST];

	if (!colon || colon == text ||
	    (text[0] == '[' ? colon[-1] != ']' : strchr(text, ':') != colon))
		return kw_fail(err, -EINVAL, "write it like 127.0.0.1:9420 or [::1]:9420");
	snprintf(host, sizeof(host), "%.*s", (int)(colon - text), text);
	if (kw_address_resolve(parsed, AF_UNSPEC, host, colon + 1, err) < 0)
		return -1;
	return kw_address_port(parsed) ? 0 : kw_fail(err, -EINVAL, "the port must not be 0");
}

static int open_listener(const union kw_address *where, struct kw_error *err)
{
	int fd = kw_tcp_listen(where);

	return fd >= 0 ? fd : kw_fail(err, fd, "cannot listen there: %s", kw_strerror(fd));
}

static void serve(void)
{
	if (!is_started || listener < 0)
		return;
	kw_http_accept_from(listener);
	kw_log(KW_LOG_NOTICE, "Serving metrics at http://%s/metrics", address_text);
}

/* False if the predecessor, if any, has no metrics. */
static bool find_old_address(union kw_address *old)
{
	const char *text =
		json_string_value(json_object_get(kw_handover_offered(PART_NAME), "address"));
	struct kw_error err;

	return text && parse(text, old, &err) == 0;
}

/* We can bind only once the predecessor has gone, but can check now that the address is ours. */
static int try_other_port(struct kw_error *err)
{
	union kw_address any_port = address;

	if (address.any.sa_family == AF_INET6)
		any_port.v6.sin6_port = 0;
	else
		any_port.v4.sin_port = 0;
	int fd = open_listener(&any_port, err);

	return fd < 0 ? -1 : close(fd);
}

static int prepare_listener(struct kw_error *err)
{
	union kw_address old;

	if (find_old_address(&old) &&
	    (kw_address_covers(&old, &address) || kw_address_covers(&address, &old)))
		return try_other_port(err);
	listener = open_listener(&address, err);
	return listener < 0 ? -1 : 0;
}

static int start(const union kw_address *wanted, struct kw_error *err)
{
	address = *wanted;
	kw_address_format(&address, address_text);
	if (kw_http_start(err) < 0)
		return -1;
	is_started = true;
	if (prepare_listener(err) < 0)
		return -1;
	if (!kw_handover_is_inheriting())
		serve();
	return 0;
}

int kw_metrics_listen(const char *text, struct kw_error *err)
{
	union kw_address wanted;
	int status = parse(text, &wanted, err);

	if (status == 0) {
		kw_control_lock();
		status = start(&wanted, err);
		kw_control_unlock();
	}
	if (status < 0)
		kw_error_prefix(err, "--metrics '%.300s'", text);
	return status;
}

void kw_metrics_stop(void)
{
	kw_control_lock();
	bool was_started = is_started;
	int fd = listener;

	is_started = false;
	listener = -1;
	kw_control_unlock();
	if (was_started)
		kw_http_stop();
	if (fd >= 0)
		close(fd);
}

/* The predecessor */

static json_t *offer(struct kw_error *err)
{
	return listener < 0 ? json_null() : json_pack("{ss}", "address", address_text);
}

static int wind_down(struct kw_error *err)
{
	if (listener < 0)
		return 0;
	/* The scrapes under way need it. */
	kw_control_unlock();
	kw_http_drain();
	kw_control_lock();
	return 0;
}

static json_t *pack(struct kw_parcel *parcel, struct kw_error *err)
{
	if (listener < 0)
		return json_null();
	return json_pack("{so}", "socket", kw_parcel_put_descriptor(parcel, listener));
}

static void resume(void)
{
	if (listener >= 0)
		kw_http_accept_from(listener);
}

/* The successor */

static int unpack(json_t *content, struct kw_parcel *parcel, struct kw_error *err)
{
	int fd = kw_parcel_take_descriptor(parcel, json_object_get(content, "socket"));
	union kw_address old;

	if (fd < 0)
		return kw_fail(err, -EPROTO, "the listening socket is missing");
	if (is_started && listener < 0 && find_old_address(&old) &&
	    kw_address_equal(&old, &address))
		listener = fd;
	else
		close(fd);
	return 0;
}

static void take_up(void)
{
	struct kw_error err;

	if (!is_started || listener >= 0)
		return;
	listener = open_listener(&address, &err);
	if (listener < 0)
		kw_log(KW_LOG_ERROR, "Going on without metrics on %s: %s", address_text,
		       err.message);
	serve();
}

static struct kw_handover_part metrics_part = {
	.name = PART_NAME,
	.rank = KW_RANK_LISTENERS,
	.offer = offer,
	.wind_down = wind_down,
	.pack = pack,
	.resume = resume,
	.unpack = unpack,
	.start = serve,
	.take_up = take_up,
};

KW_HANDOVER_REGISTER(metrics_part)

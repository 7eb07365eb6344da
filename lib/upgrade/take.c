/* The successor's side. */
#include "handover/steps.h"
#include "reactor/reactor.h"
#include "upgrade/upgrade.h"
#include "util/json.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define OFFER_TIMEOUT_MS 30000
#define SEND_TIMEOUT_MS 2000
/* The predecessor first drains what it cannot hand over. */
#define STATE_TIMEOUT_MS 120000
#define EXIT_TIMEOUT_MS 60000
#define EXPECTED_DESCRIPTORS 32768

static atomic_bool abandoned;
static struct kw_channel channel = {-1, "the running target", &abandoned};
static struct kw_parcel offer;
static pid_t predecessor;
static int predecessor_fd = -1; /* Readable once it has exited. */

/* Decides between the commit and kw_takeover_abandon(). */
static pthread_mutex_t deciding = PTHREAD_MUTEX_INITIALIZER;
static bool is_uncommitted;

static int connect_to(const char *path, struct kw_error *err)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	if (strlen(path) >= sizeof(address.sun_path))
		return kw_fail(err, -ENAMETOOLONG, "'%s' is too long for a socket's path", path);
	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	channel.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (channel.fd < 0 || connect(channel.fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		return kw_fail(err, -errno,
			       "cannot reach a running target at %s: %s; give its socket with -r, "
			       "and run as its user",
			       path, kw_strerror(errno));
	return 0;
}

/* A target that refuses does so in JSON-RPC, and one that agrees never begins with a brace. */
static int check_for_refusal(struct kw_error *err)
{
	char text[4 * sizeof(err->message)];
	const char *message = "it gave no reason";

	if (recv(channel.fd, text, 1, MSG_PEEK) != 1 || text[0] != '{')
		return 0;

	ssize_t length = recv(channel.fd, text, sizeof(text), 0);
	json_t *reply = kw_json_read(text, KW_MAX(length, 0), JSON_DISABLE_EOF_CHECK, NULL);

	json_unpack(reply, "{s{ss}}", "error", "message", &message);
	kw_error_set(err, -EPERM, "the running target refuses: %s", message);
	json_decref(reply);
	return -1;
}

static int ask(struct kw_error *err)
{
	if (dprintf(channel.fd, "{\"id\":1,\"method\":\"%s\",\"params\":{\"versions\":[%d]}}",
		    KW_UPGRADE_METHOD, KW_HANDOVER_VERSION) < 0)
		return kw_fail(err, -errno, "cannot talk to %s: %s", channel.peer,
			       kw_strerror(errno));
	if (kw_channel_wait(&channel, OFFER_TIMEOUT_MS, err) < 0)
		return -1;
	return check_for_refusal(err);
}

/* Growing the table later, with other threads running, would add to the pause. */
static void grow_descriptor_table(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) < 0)
		return;

	int highest = (int)KW_MIN(limit.rlim_cur, EXPECTED_DESCRIPTORS) - 1;
	int fd = fcntl(channel.fd, F_DUPFD_CLOEXEC, highest);

	if (fd >= 0)
		close(fd);
}

static int fail_as_malformed(const json_error_t *error, struct kw_error *err)
{
	return kw_fail(err, -EPROTO, "%s sent a malformed message: %s", channel.peer, error->text);
}

int kw_takeover_begin(const char *rpc_socket, struct kw_error *err)
{
	const char *release;
	json_t *parts;
	json_t *descriptors;
	json_error_t error;

	pthread_mutex_lock(&deciding);
	is_uncommitted = true;
	pthread_mutex_unlock(&deciding);
	if (connect_to(rpc_socket, err) < 0 ||
	    kw_channel_check_peer(&channel, &predecessor, err) < 0 || ask(err) < 0)
		return -1;
	grow_descriptor_table();
	if (kw_channel_receive(&channel, KW_MESSAGE_OFFER, &offer, OFFER_TIMEOUT_MS, err) < 0)
		return -1;
	if (json_unpack_ex(offer.content, &error, 0, "{ss si so so}", "release", &release,
			   "process", &predecessor, "parts", &parts, "descriptors",
			   &descriptors) != 0)
		return fail_as_malformed(&error, err);
	predecessor_fd =
		kw_parcel_take_descriptor(&offer, json_object_get(offer.content, "process_fd"));
	kw_log(KW_LOG_NOTICE, "Taking over from Keelway %s, process %d", release, predecessor);
	kw_handover_inherit_descriptors(descriptors, &offer);
	return kw_parts_inherit(parts, err);
}

int kw_takeover_configure(struct kw_error *err)
{
	size_t length;
	const char *text =
		kw_parcel_bytes(&offer, json_object_get(offer.content, "configuration"), &length);

	if (!text)
		return kw_fail(err, -EPROTO, "%s sent no configuration", channel.peer);
	return kw_config_load_text("the running target's configuration", text, length,
				   &(struct kw_config_options){0}, err);
}

static int send_commit(struct kw_error *err)
{
	pthread_mutex_lock(&deciding);

	int status = abandoned ? kw_fail(err, -ECANCELED, "a signal told the process to stop")
			       : kw_channel_send(&channel, KW_MESSAGE_COMMIT, NULL, SEND_TIMEOUT_MS,
						 err);

	is_uncommitted = status < 0;
	pthread_mutex_unlock(&deciding);
	return status;
}

static void report(json_t *remarks, json_int_t paused_at_us)
{
	double pause_ms = (double)(kw_channel_now_us() - (uint64_t)paused_at_us) / 1000;
	json_t *remark;
	size_t index;

	kw_log(KW_LOG_NOTICE, "Took over from process %d; hosts were paused for %.1f ms",
	       predecessor, pause_ms);
	json_array_foreach(remarks, index, remark) {
		if (json_is_string(remark))
			kw_log(KW_LOG_NOTICE, "%s", json_string_value(remark));
	}
}

static int adopt(struct kw_parcel *state, struct kw_error *err)
{
	json_t *parts;
	json_t *remarks;
	json_int_t paused_at_us;
	json_error_t error;

	if (json_unpack_ex(state->content, &error, 0, "{so so sI}", "parts", &parts, "remarks",
			   &remarks, "paused_at_us", &paused_at_us) != 0)
		return fail_as_malformed(&error, err);
	kw_control_lock();

	int status = kw_parts_unpack(parts, state, err) < 0 ? -1 : send_commit(err);

	if (status == 0) {
		kw_parts_start();
		report(remarks, paused_at_us);
	}
	kw_control_unlock();
	return status;
}

int kw_takeover_commit(struct kw_error *err)
{
	struct kw_parcel state;

	if (kw_handover_settle_descriptors(err) < 0 ||
	    kw_channel_send(&channel, KW_MESSAGE_READY, NULL, SEND_TIMEOUT_MS, err) < 0)
		return -1;

	int status = kw_channel_receive(&channel, KW_MESSAGE_STATE, &state, STATE_TIMEOUT_MS, err);

	if (status == 0)
		status = adopt(&state, err);
	kw_parcel_release(&state);
	return status;
}

void kw_takeover_finish(void)
{
	/* The socket closes with the process too, but perhaps before its other descriptors. */
	struct kw_channel ending = channel;
	struct kw_error err;

	if (predecessor_fd >= 0)
		ending.fd = predecessor_fd;
	if (kw_channel_wait(&ending, EXIT_TIMEOUT_MS, &err) < 0 && err.code == -ETIMEDOUT)
		kw_log(KW_LOG_WARNING, "Process %d has yet to exit; going on without that",
		       predecessor);
	kw_control_lock();
	kw_parts_take_up();
	kw_control_unlock();
	kw_parcel_release(&offer);
	if (predecessor_fd >= 0)
		close(predecessor_fd);
	close(channel.fd);
}

bool kw_takeover_abandon(const struct kw_error *cause)
{
	abandoned = true;
	pthread_mutex_lock(&deciding);

	bool must_exit = is_uncommitted;

	if (must_exit && cause && channel.fd >= 0)
		kw_channel_send_failure(&channel, cause);
	pthread_mutex_unlock(&deciding);
	return must_exit;
}

/* A socket's name in the file system. Only a socket that nobody has open is ever replaced. */
#include "vhost/core.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

/* A datagram socket cannot connect to a live stream socket, so its owner sees nothing of this. */
static bool is_dead(const char *path)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);

	bool is_refused = probe >= 0 &&
			  connect(probe, (struct sockaddr *)&address, sizeof(address)) < 0 &&
			  errno == ECONNREFUSED;

	kw_vhost_replace_fd(&probe, -1);
	return is_refused;
}

static bool is_same_file(const struct stat *found, const struct kw_vhost_socket_file *file)
{
	return found->st_dev == file->device && found->st_ino == file->inode;
}

static int check_replaceable(const char *path, const struct stat *found, struct kw_error *err)
{
	if (!S_ISSOCK(found->st_mode))
		return kw_fail(err, -EEXIST, "%s is not a socket; choose another name", path);
	if (!is_dead(path))
		return kw_fail(err, -EADDRINUSE,
			       "a process may be listening on %s; stop it, or choose another name",
			       path);
	return 0;
}

int kw_vhost_socket_check(const char *path, const struct kw_vhost_socket_file *own,
			  struct kw_error *err)
{
	struct stat found;

	if (lstat(path, &found) < 0 || (S_ISSOCK(found.st_mode) && is_same_file(&found, own)))
		return 0;
	return check_replaceable(path, &found, err);
}

int kw_vhost_socket_publish(const char *private_path, const char *path,
			    struct kw_vhost_socket_file *file, struct kw_error *err)
{
	struct stat found;

	if (lstat(path, &found) == 0) {
		if (check_replaceable(path, &found, err) < 0)
			return -1;
		kw_vhost_socket_withdraw(
			path, &(struct kw_vhost_socket_file){found.st_dev, found.st_ino});
	}
	if (lstat(private_path, &found) < 0 || link(private_path, path) < 0)
		return kw_fail(err, -errno, "cannot create %s", path);
	*file = (struct kw_vhost_socket_file){found.st_dev, found.st_ino};
	return 0;
}

void kw_vhost_socket_withdraw(const char *path, const struct kw_vhost_socket_file *file)
{
	struct stat found;

	if (lstat(path, &found) == 0 && is_same_file(&found, file))
		unlink(path);
}

/*
 * Signalling a front end's eventfd. A write() could block for ever, since the front end shares the
 * file's flags and can fill its counter. The kernel's own signal cannot, so we have it send one,
 * for an empty asynchronous read that is over at once.
 */
#include "vhost/core.h"

#include <errno.h>
#include <fcntl.h>
#include <libaio.h>
#include <unistd.h>

#define DEPTH 64

/* They last as long as the reactor's process. */
static _Thread_local struct signaller {
	io_context_t context;
	int null_fd;
	int unreaped;
} signaller;

int kw_vhost_signals_prepare(struct kw_error *err)
{
	if (signaller.context)
		return 0;
	signaller.null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);

	int result = signaller.null_fd < 0 ? -errno : io_setup(DEPTH, &signaller.context);

	if (result == 0)
		return 0;
	kw_vhost_replace_fd(&signaller.null_fd, -1);
	return kw_fail(err, result,
		       "cannot set up interrupts: %s; they need /dev/null, and room under "
		       "fs.aio-max-nr",
		       kw_strerror(result));
}

bool kw_vhost_signal(int fd)
{
	struct signaller *own = &signaller;
	struct iocb empty_read;
	struct iocb *list = &empty_read;

	if (own->unreaped == DEPTH) {
		struct io_event events[DEPTH];
		struct timespec no_wait = {0};
		int count = io_getevents(own->context, 0, DEPTH, events, &no_wait);

		own->unreaped -= KW_MAX(count, 0);
	}
	io_prep_pread(&empty_read, own->null_fd, own, 0, 0);
	io_set_eventfd(&empty_read, fd);
	if (io_submit(own->context, 1, &list) != 1)
		return false;
	own->unreaped++;
	return true;
}

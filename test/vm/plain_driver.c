/* Preloaded, it makes soft-RoCE refuse what bnxt_re does: invalidating, and resizing. */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define EXPORTED __attribute__((visibility("default")))

static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	for (; request; request = request->next) {
		struct ibv_send_wr alone = *request;
		int result = EINVAL;

		alone.next = NULL;
		if (request->opcode == IBV_WR_SEND_WITH_INV)
			fputs("The driver refuses to invalidate\n", stderr);
		else
			result = real_post_send(qp, &alone, refused);
		if (result != 0) {
			*refused = request;
			return result;
		}
	}
	return 0;
}

EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *(*real)(struct ibv_context *) = dlsym(RTLD_NEXT, "ibv_alloc_pd");

	if (context->ops.post_send != post_send) {
		real_post_send = context->ops.post_send;
		context->ops.post_send = post_send;
	}
	return real(context);
}

EXPORTED int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
	return EOPNOTSUPP;
}

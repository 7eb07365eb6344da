/* A bdev that fails, holds or corrupts I/O on request. */
#include "bdev/stack/plan.h"
#include "handover/fields.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Held I/O looks for its release, since control code cannot call on an embedded reactor. */
#define RELEASE_POLL_MS 10
#define RETRY_MS 1
/* Read, write, flush and unmap. */
#define INJECTED_TYPES (KW_IO_UNMAP + 1)

/* A live upgrade passes these numbers on. */
enum effect {
	FAILURE,
	NVME_FAILURE,
	PENDING,
	CORRUPT_DATA,
	NOMEM,
	NO_EFFECT
};

static const char *const effect_names[] = {"failure", "nvme_failure", "pending", "corrupt_data",
					   "nomem"};

/* One word, so that a reactor never sees parts of two. */
struct fault {
	uint8_t effect;
	uint8_t corrupt_value;
	uint16_t status;
	uint32_t corrupt_offset;
};

struct injection {
	_Atomic struct fault fault;
	_Atomic uint32_t queue_depth;
	_Atomic uint32_t remaining;
};

struct error_disk {
	struct kw_stacked stacked;
	struct injection injections[INJECTED_TYPES];
	_Atomic uint64_t releases;
};

struct io_state {
	struct fault fault;
	uint64_t releases; /* The disk's, before the I/O was held. */
};

static_assert(sizeof(struct io_state) <= KW_STACK_IO_SIZE, "it is kept in the I/O");

static struct error_disk *disk_of(const struct kw_bdev *bdev)
{
	return KW_CONTAINER_OF(bdev, struct error_disk, stacked.bdev);
}

static struct io_state *state_of(struct kw_io *io)
{
	return (struct io_state *)io->backend;
}

/* I/O */

static struct fault draw_fault(const struct kw_bdev_channel *channel, enum kw_io_type type)
{
	const struct fault none = {.effect = NO_EFFECT};

	if (type == KW_IO_WRITE_ZEROES)
		return none;
	if (type >= KW_IO_COMPARE)
		type = type == KW_IO_COMPARE ? KW_IO_READ : KW_IO_WRITE;

	struct injection *injection = &disk_of(channel->bdev)->injections[type];
	uint32_t remaining = injection->remaining;

	while (remaining > 0 && kw_stack_in_flight(channel) >= injection->queue_depth) {
		if (atomic_compare_exchange_weak(&injection->remaining, &remaining, remaining - 1))
			return injection->fault;
	}
	return none;
}

static void flip_byte(struct kw_io *io)
{
	struct fault fault = state_of(io)->fault;
	struct kw_iov_cursor data = {.iov = io->iov, .offset = fault.corrupt_offset};

	if (fault.effect != CORRUPT_DATA || fault.corrupt_offset >= kw_io_bytes(io))
		return;

	uint8_t *byte = kw_iov_take(&data, 1).iov_base;

	/* A bdev above may write from the zeros that everyone shares. */
	if ((uintptr_t)byte - (uintptr_t)kw_bdev_zeros() >= (uintptr_t)KW_BUFFER_MAX)
		*byte ^= fault.corrupt_value;
}

/* Corrupts what was read, and mends the buffer of a write. */
static kw_status returned(struct kw_io *io, kw_status status)
{
	if (io->type == KW_IO_READ || io->type == KW_IO_WRITE)
		flip_byte(io);
	return status;
}

static kw_status hold(struct kw_bdev_channel *channel, struct kw_io *io)
{
	if (state_of(io)->releases != disk_of(channel->bdev)->releases)
		return kw_stack_forward(channel, io);
	return kw_stack_postpone(io, kw_ticks_from_ms(RELEASE_POLL_MS), hold);
}

static kw_status submit(struct kw_bdev_channel *channel, struct kw_io *io)
{
	struct io_state *state = state_of(io);

	state->releases = disk_of(channel->bdev)->releases;
	state->fault = draw_fault(channel, io->type);
	switch (state->fault.effect) {
	case FAILURE:
		return NVME_SC_INTERNAL;
	case NVME_FAILURE:
		return state->fault.status;
	case PENDING:
		return hold(channel, io);
	case NOMEM:
		return kw_stack_postpone(io, kw_ticks_from_ms(RETRY_MS), submit);
	default:
		if (io->type == KW_IO_WRITE)
			flip_byte(io);
		return kw_stack_forward(channel, io);
	}
}

/* Control */

static json_t *describe(const struct kw_bdev *bdev)
{
	return json_pack("{s:{s:s}}", "error_disk", "base_bdev",
			 kw_stacked_of(bdev)->base->info.name);
}

static const struct kw_field fault_fields[] = {
	KW_FIELD(struct fault, effect, NUMBER),
	KW_FIELD(struct fault, corrupt_value, NUMBER),
	KW_FIELD(struct fault, status, NUMBER),
	KW_FIELD(struct fault, corrupt_offset, NUMBER),
	{0},
};

static json_t *pack(struct kw_bdev *bdev)
{
	json_t *packed = json_object();

	for (size_t i = 0; i < INJECTED_TYPES; i++) {
		const struct injection *injection = &disk_of(bdev)->injections[i];
		struct fault fault = injection->fault;
		json_t *each =
			json_pack("{so sI sI}", "fault", kw_fields_write(fault_fields, &fault),
				  "queue_depth", (json_int_t)injection->queue_depth, "remaining",
				  (json_int_t)injection->remaining);

		if (json_object_set_new(packed, kw_io_type_names[i], each) != 0) {
			json_decref(packed);
			return NULL;
		}
	}
	return packed;
}

static int unpack(struct kw_bdev *bdev, json_t *content)
{
	for (size_t i = 0; i < INJECTED_TYPES; i++) {
		struct injection *injection = &disk_of(bdev)->injections[i];
		json_t *each = json_object_get(content, kw_io_type_names[i]);
		struct fault fault;

		if (kw_fields_read(fault_fields, &fault, json_object_get(each, "fault")) < 0)
			return -1;
		injection->fault = fault;
		injection->queue_depth = json_integer_value(json_object_get(each, "queue_depth"));
		injection->remaining = json_integer_value(json_object_get(each, "remaining"));
	}
	return 0;
}

static const struct kw_bdev_ops error_ops = {
	KW_STACK_OPS,	      .product_name = "Error Injection Disk", .submit = submit,
	.describe = describe, .destroy = kw_plan_free_device,	      .pack = pack,
	.unpack = unpack,
};

#define NAME_SIZE (sizeof("EE_") + KW_BDEV_NAME_MAX)

static const char *make_name(char name[NAME_SIZE], const char *base_name)
{
	snprintf(name, NAME_SIZE, "EE_%s", base_name);
	return name;
}

static int build(struct kw_plan *plan, const struct kw_bdev *base, struct kw_error *err)
{
	struct error_disk *disk = calloc(1, sizeof(*disk));
	char name[NAME_SIZE];

	if (!disk)
		return kw_fail(err, -ENOMEM, "no memory for an error bdev");
	disk->stacked.returned = returned;
	return kw_plan_add_device(plan, &disk->stacked, make_name(name, base->info.name), err);
}

static const struct kw_plan_kind error_kind = {
	.method = "bdev_error_create",
	.base_param = "base_name",
	.ops = &error_ops,
	.build = build,
};

static json_t *create_error(const struct kw_args *args, struct kw_error *err)
{
	char name[NAME_SIZE];

	make_name(name, kw_arg_string(args, "base_name"));
	return kw_plan_create(&error_kind, name, args, err) ? json_true() : NULL;
}

static json_t *delete_error(const struct kw_args *args, struct kw_error *err)
{
	return kw_plan_delete(kw_plan_find(&error_kind, kw_arg_string(args, "name"), err), err);
}

static int read_fault(struct fault *fault, const struct kw_args *args, struct kw_error *err)
{
	*fault = (struct fault){
		.corrupt_value = kw_arg_uint(args, "corrupt_value"),
		.status = kw_arg_uint(args, "nvme_sct") << NVME_SCT_SHIFT |
			  kw_arg_uint(args, "nvme_sc"),
		.corrupt_offset = kw_arg_uint(args, "corrupt_offset"),
	};
	while (fault->effect < NOMEM &&
	       strcmp(effect_names[fault->effect], kw_arg_string(args, "error_type")) != 0)
		fault->effect++;
	if ((fault->effect == NVME_FAILURE) != (fault->status != NVME_SC_SUCCESS))
		return kw_fail(err, -EINVAL,
			       "error_type nvme_failure needs nvme_sct or nvme_sc, and no other "
			       "type takes them");
	if (fault->effect == CORRUPT_DATA && fault->corrupt_value == 0)
		return kw_fail(err, -EINVAL, "corrupt_value 0 would change no bit; give 1 to 255");
	return 0;
}

static json_t *inject_error(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), &error_ops, err);
	const char *io_type = kw_arg_string(args, "io_type");
	struct fault fault;

	if (!bdev || read_fault(&fault, args, err) < 0)
		return NULL;
	for (size_t i = 0; i < INJECTED_TYPES; i++) {
		struct injection *injection = &disk_of(bdev)->injections[i];

		if (strcmp(io_type, "clear") == 0) {
			injection->remaining = 0;
		} else if (strcmp(io_type, "all") == 0 ||
			   strcmp(io_type, kw_io_type_names[i]) == 0) {
			injection->remaining = 0;
			injection->fault = fault;
			injection->queue_depth = kw_arg_uint(args, "queue_depth");
			injection->remaining = kw_arg_uint(args, "num");
		}
	}
	return json_true();
}

static json_t *resume_pending(const struct kw_args *args, struct kw_error *err)
{
	const struct kw_bdev *bdev = kw_bdev_find(kw_arg_string(args, "name"), &error_ops, err);

	if (!bdev)
		return NULL;
	disk_of(bdev)->releases++;
	return json_true();
}

static const struct kw_rpc_param create_params[] = {
	{"base_name", KW_PARAM_STRING, "#1", "Name or UUID of the bdev below", .required = true,
	 .min = 1, .max = KW_BDEV_NAME_MAX},
	{"uuid", KW_PARAM_UUID, .help = "UUID of the bdev; from the base's if not given"},
	{0},
};

static const struct kw_rpc_param inject_params[] = {
	{"name", KW_PARAM_STRING, "#1", "Name or UUID of the error bdev", .required = true},
	{"io_type", KW_PARAM_STRING, "#2", "The I/O to hit; `clear` ends every injection",
	 .required = true, .choices = "clear read write unmap flush all"},
	{"error_type", KW_PARAM_STRING, "#3", "What happens to it", .required = true,
	 .choices = "failure nvme_failure pending corrupt_data nomem"},
	{"num", KW_PARAM_UINT, "-n", "How many I/Os of each type to hit", .fallback = "1",
	 .max = UINT32_MAX},
	{"queue_depth", KW_PARAM_UINT, "-q", "Hit only while a channel has this many at the base",
	 .max = UINT32_MAX},
	{"corrupt_offset", KW_PARAM_UINT, "-o", "The byte of the I/O to corrupt",
	 .max = UINT32_MAX},
	{"corrupt_value", KW_PARAM_UINT, "-v", "The bits of it to flip", .max = UINT8_MAX},
	{"nvme_sct", KW_PARAM_UINT, .help = "Status code type of an `nvme_failure`",
	 .max = NVME_SCT_MASK},
	{"nvme_sc", KW_PARAM_UINT, .help = "Status code of an `nvme_failure`", .max = UINT8_MAX},
	{0},
};

static const struct kw_rpc_method error_methods[] = {
	{
		.name = "bdev_error_create",
		.aliases = "construct_error_bdev",
		.help = "Create a bdev for injecting faults, named EE_ and its base's name",
		.params = create_params,
		.output = KW_PRINT_STRING,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = create_error,
	},
	{
		.name = "bdev_error_delete",
		.aliases = "delete_error_bdev",
		.help = "Delete an error bdev",
		.params = kw_bdev_name_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.handler = delete_error,
	},
	{
		.name = "bdev_error_inject_error",
		.aliases = "bdev_inject_error",
		.help = "Fail, hold or corrupt the next I/Os of an error bdev",
		.params = inject_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = inject_error,
	},
	{
		.name = "bdev_error_resume_pending",
		.help = "Let the I/O that an error bdev holds go on",
		.params = kw_bdev_name_params,
		.bad_params_code = KW_RPC_INTERNAL_ERROR,
		.is_read_only = true,
		.handler = resume_pending,
	},
};

KW_RPC_REGISTER(error_methods)

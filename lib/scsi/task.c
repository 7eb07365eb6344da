/* The life of a task: checks that all commands share, its waits, and its end. */
#include "scsi/internal.h"

/* Ending */

static enum kw_scsi_progress end_aborted(struct kw_scsi_task *task, enum kw_scsi_outcome outcome)
{
	task->outcome = outcome;
	task->status = KW_SCSI_TASK_ABORTED;
	task->sense_length = 0;
	task->length = 0;
	task->transferred = 0;
	return KW_SCSI_OVER;
}

static enum kw_scsi_progress end_overrun(struct kw_scsi_task *task)
{
	uint32_t length = task->length;

	kw_scsi_fail(task, KW_SENSE_BAD_BUFFER);
	task->outcome = KW_SCSI_OVERRUN;
	task->length = length;
	return KW_SCSI_OVER;
}

enum kw_scsi_progress kw_scsi_end(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	return KW_SCSI_OVER;
}

enum kw_scsi_progress kw_scsi_reply(struct kw_scsi_task *task, const void *data, size_t size)
{
	task->length = KW_MIN(task->length, size);
	if (task->length > task->buffer_size && !task->nexus->reports_overflow)
		return end_overrun(task);
	task->transferred = KW_MIN(task->length, task->buffer_size);
	kw_iov_scatter(&(struct kw_iov_cursor){.iov = task->iov}, data, task->transferred);
	return KW_SCSI_OVER;
}

/* Only a task that waits is listed, so one that ends inline pays nothing for task management. */
static inline enum kw_scsi_progress list_if_pending(struct kw_scsi_task *task,
						    enum kw_scsi_progress progress)
{
	if (progress == KW_SCSI_PENDING) {
		TAILQ_INSERT_TAIL(&task->nexus->tasks, task, link);
		kw_gate_enter(&task->nexus->gate);
	}
	return progress;
}

static void hand_back(struct kw_scsi_task *task)
{
	struct kw_scsi_nexus *nexus = task->nexus;
	bool is_aborted = task->verdict != KW_SCSI_COMPLETED;

	TAILQ_REMOVE(&nexus->tasks, task, link);
	kw_gate_leave(&nexus->gate);
	if (kw_unlikely(is_aborted))
		end_aborted(task, task->verdict);
	task->done(task);
	if (kw_unlikely(is_aborted))
		kw_scsi_review_tmfs(nexus);
}

/* Waiting */

/* The path on which the task was parsed. NULL, having ended the task, if it may not go on. */
static struct kw_scsi_path *find_path_again(struct kw_scsi_task *task)
{
	struct kw_scsi_path *path = kw_scsi_path_find(task->nexus, task->lun);

	if (!path || task->epoch < path->first_epoch)
		kw_scsi_fail(task, KW_SENSE_NO_LUN);
	else if (task->epoch != path->epoch || task->verdict != KW_SCSI_COMPLETED)
		end_aborted(task, KW_SCSI_ABORTED);
	else
		return path;
	return NULL;
}

/* False, having ended the task, if it would write and may not. */
static bool check_protection(struct kw_scsi_task *task, const struct kw_scsi_path *path)
{
	if (!(task->command->flags & KW_COMMAND_WRITES) || !kw_scsi_is_protected(path))
		return true;
	kw_scsi_fail(task, path->info->read_only ? KW_SENSE_WRITE_PROTECTED
						 : KW_SENSE_SOFTWARE_PROTECTED);
	return false;
}

/* False, having ended the task, if a reservation forbids it. One that has begun goes on. */
static bool check_reservation(struct kw_scsi_task *task, const struct kw_scsi_path *path)
{
	uint8_t flags = task->command->flags;
	enum kw_scsi_denial denial = KW_DENY_READS;

	if (flags & (KW_COMMAND_ALWAYS_RUNS | KW_COMMAND_RESERVES) || !path->denials)
		return true;
	if (flags & (KW_COMMAND_WRITES | KW_COMMAND_CHANGES))
		denial = KW_DENY_CHANGES;
	else if (flags & KW_COMMAND_ASKS_STATUS)
		denial = KW_DENY_STATUS;
	if (!(path->denials & denial))
		return true;
	kw_scsi_refuse(task, KW_SCSI_RESERVATION_CONFLICT);
	return false;
}

static void take_next_step(struct kw_task *step)
{
	struct kw_scsi_task *task = KW_CONTAINER_OF(step, struct kw_scsi_task, step);
	struct kw_scsi_path *path = find_path_again(task);

	if (!path || !check_protection(task, path) || task->next_step(task, path) == KW_SCSI_OVER)
		hand_back(task);
}

static void defer_next_step(struct kw_scsi_task *task)
{
	task->step = (struct kw_task){.run = take_next_step};
	kw_defer(&task->step, KW_STAGE_SUBMIT);
}

char *kw_scsi_take_workspace(struct kw_scsi_task *task, struct kw_scsi_path *path,
			     kw_scsi_step *retry)
{
	if (path->is_workspace_taken) {
		task->next_step = retry;
		STAILQ_INSERT_TAIL(&path->workspace_waiters, task, workspace_link);
		return NULL;
	}
	path->is_workspace_taken = true;
	task->workspace_path = path;
	return path->workspace;
}

/* All waiters try again, in order. So none is left on a path whose channel has drained. */
static void release_workspace(struct kw_scsi_task *task)
{
	struct kw_scsi_path *path = task->workspace_path;
	struct kw_scsi_task *waiter;

	task->workspace_path = NULL;
	path->is_workspace_taken = false;
	STAILQ_FOREACH(waiter, &path->workspace_waiters, workspace_link)
		defer_next_step(waiter);
	STAILQ_INIT(&path->workspace_waiters);
}

enum kw_scsi_progress kw_scsi_yield(struct kw_scsi_task *task, kw_scsi_step *next)
{
	release_workspace(task);
	task->next_step = next;
	defer_next_step(task);
	return KW_SCSI_PENDING;
}

enum kw_scsi_progress kw_scsi_visit_control(struct kw_scsi_task *task,
					    void (*visit)(struct kw_task *step), kw_scsi_step *next)
{
	task->next_step = next;
	task->step = (struct kw_task){.run = visit};
	kw_control_post(&task->step);
	return KW_SCSI_PENDING;
}

struct visit {
	const struct kw_scsi_task *task;
	struct kw_scsi_lun *lun;
};

static void find_visited_lun(void *arg)
{
	struct visit *visit = arg;
	const struct kw_scsi_task *task = visit->task;
	const struct kw_scsi_path *path = kw_scsi_path_find(task->nexus, task->lun);

	if (path && path->epoch == task->epoch && task->verdict == KW_SCSI_COMPLETED)
		visit->lun = path->lun;
}

struct kw_scsi_lun *kw_scsi_visited_lun(struct kw_scsi_task *task)
{
	struct visit visit = {.task = task};

	kw_reactor_call(task->nexus->reactor, find_visited_lun, &visit);
	return visit.lun;
}

void kw_scsi_return(struct kw_scsi_task *task)
{
	task->step.run = take_next_step;
	kw_post(task->nexus->reactor, &task->step);
}

/* I/O */

static enum kw_scsi_progress follow_io(struct kw_scsi_task *task, kw_status status)
{
	if (kw_unlikely(task->workspace_path))
		release_workspace(task);
	if (kw_unlikely(status != NVME_SC_SUCCESS))
		return find_path_again(task) ? kw_scsi_fail_io(task, status) : KW_SCSI_OVER;
	if (kw_likely(!task->next_step))
		return KW_SCSI_OVER;
	defer_next_step(task);
	return KW_SCSI_PENDING;
}

static void on_io_done(struct kw_io *io, kw_status status)
{
	struct kw_scsi_task *task = KW_CONTAINER_OF(io, struct kw_scsi_task, io);

	if (follow_io(task, status) == KW_SCSI_OVER)
		hand_back(task);
}

static inline enum kw_scsi_progress start_io(struct kw_scsi_task *task, struct kw_scsi_path *path,
					     kw_scsi_step *next)
{
	task->next_step = next;
	task->io.done = on_io_done;
	kw_status status = kw_bdev_submit(path->channel, &task->io);

	return status == KW_STATUS_PENDING ? KW_SCSI_PENDING : follow_io(task, status);
}

enum kw_scsi_progress kw_scsi_start_io(struct kw_scsi_task *task, struct kw_scsi_path *path,
				       kw_scsi_step *next)
{
	return start_io(task, path, next);
}

/* With no wait between: a path whose channel has drained is freed, and its workspace with it. */
static enum kw_scsi_progress follow_held_io(struct kw_scsi_task *task, kw_status status)
{
	struct kw_scsi_path *path = find_path_again(task);

	task->io_status = status;
	if (path && check_protection(task, path) && task->next_step(task, path) == KW_SCSI_PENDING)
		return KW_SCSI_PENDING;
	if (task->workspace_path)
		release_workspace(task);
	return KW_SCSI_OVER;
}

static void on_held_io_done(struct kw_io *io, kw_status status)
{
	struct kw_scsi_task *task = KW_CONTAINER_OF(io, struct kw_scsi_task, io);

	if (follow_held_io(task, status) == KW_SCSI_OVER)
		hand_back(task);
}

enum kw_scsi_progress kw_scsi_start_held_io(struct kw_scsi_task *task, struct kw_scsi_path *path,
					    kw_scsi_step *next)
{
	task->next_step = next;
	task->io.done = on_held_io_done;
	kw_status status = kw_bdev_submit(path->channel, &task->io);

	return status == KW_STATUS_PENDING ? KW_SCSI_PENDING : follow_held_io(task, status);
}

static kw_status check_sender(const struct kw_sender *sender)
{
	const struct kw_scsi_task *task = KW_CONTAINER_OF(sender, struct kw_scsi_task, sender);

	if (task->nexus->has_lost_data && task->nexus->has_lost_data(task))
		return NVME_SC_ABORT_QUEUE;
	return task->verdict == KW_SCSI_COMPLETED ? NVME_SC_SUCCESS : NVME_SC_ABORT_QUEUE;
}

static void on_turn(struct kw_io *io, kw_status status)
{
	struct kw_scsi_task *task = KW_CONTAINER_OF(io, struct kw_scsi_task, io);

	follow_io(task, status);
	hand_back(task);
}

enum kw_scsi_progress kw_scsi_await_turn(struct kw_scsi_task *task)
{
	if (!(task->command->flags & KW_COMMAND_IS_TRANSFER) || task->length == 0)
		return KW_SCSI_READY;
	struct kw_scsi_path *path = find_path_again(task);

	if (!path)
		return KW_SCSI_OVER;
	if (!atomic_load_explicit(&path->info->is_limited, memory_order_relaxed))
		return KW_SCSI_READY;
	task->next_step = NULL;
	task->io.done = on_turn;
	task->io.flags |= KW_IO_HAS_TURN;
	kw_status status = kw_bdev_await_turn(path->channel, &task->io);

	if (status == KW_STATUS_PENDING)
		return list_if_pending(task, KW_SCSI_PENDING);
	return status == NVME_SC_SUCCESS ? KW_SCSI_READY : kw_scsi_fail_io(task, status);
}

/* Starting */

static inline void begin(struct kw_scsi_task *task, const struct kw_scsi_path *path)
{
	task->outcome = KW_SCSI_COMPLETED;
	task->status = KW_SCSI_GOOD;
	task->sense_length = 0;
	task->verdict = KW_SCSI_COMPLETED;
	task->has_descriptor_sense = path && path->modes & KW_MODE_DESCRIPTOR_SENSE;
	task->epoch = path ? path->epoch : 0;
	task->workspace_path = NULL;
	task->sender.flow = task->flow;
	task->sender.check = check_sender;
	task->sender.is_paused = NULL;
	task->io.lease = task->nexus->lease;
	task->io.sender = &task->sender;
}

static enum kw_scsi_progress parse_fields(struct kw_scsi_task *task, struct kw_scsi_path *path)
{
	const struct kw_scsi_command *command = task->command;
	unsigned int last = kw_scsi_cdb_length(task->cdb[0]) - 1;
	uint8_t refused = task->cdb[1] & command->refused_bits;

	if (refused)
		return kw_scsi_bad_cdb(
			task, 1, refused & KW_SCSI_PROTECT_BITS ? 7 : kw_highest_bit(refused));
	refused = task->cdb[last] & KW_SCSI_NACA_AND_LINK_BITS;
	if (refused)
		return kw_scsi_bad_cdb(task, last, kw_highest_bit(refused));
	task->direction = command->data.direction;
	if (task->direction == KW_SCSI_DATA_IN)
		task->length = KW_SCSI_REPLY_MAX;
	if (command->data.size > 0) {
		uint32_t asked = kw_get_be(&task->cdb[command->data.offset], command->data.size);

		task->length =
			task->direction == KW_SCSI_DATA_IN ? KW_MIN(asked, task->length) : asked;
	}
	return command->parse ? command->parse(task, path) : KW_SCSI_READY;
}

/* A read then has no buffer, and a transport that reports overflows can say that nothing moved. */
static enum kw_scsi_progress end_misdirected(struct kw_scsi_task *task)
{
	bool reads =
		task->direction == KW_SCSI_DATA_IN && task->command->flags & KW_COMMAND_IS_TRANSFER;

	return reads && task->nexus->reports_overflow ? KW_SCSI_OVER : end_overrun(task);
}

enum kw_scsi_progress kw_scsi_parse(struct kw_scsi_task *task)
{
	struct kw_scsi_path *path = kw_scsi_path_find(task->nexus, task->lun);

	begin(task, path);
	task->direction = KW_SCSI_NO_DATA;
	task->length = 0;
	task->transferred = 0;
	task->io.flags = 0;
	task->io.iov = NULL;
	task->io.iov_count = 0;
	task->command = kw_scsi_command_for(task, path);
	if (!task->command || !check_reservation(task, path) ||
	    parse_fields(task, path) == KW_SCSI_OVER || !check_protection(task, path))
		return KW_SCSI_OVER;
	if (task->length == 0)
		task->direction = KW_SCSI_NO_DATA;
	else if (task->buffer_size > 0 && task->buffer_direction != task->direction)
		return end_misdirected(task);
	return KW_SCSI_READY;
}

/* A reply may turn out shorter than was asked for, so it is checked once it is known. */
static bool lacks_buffer(const struct kw_scsi_task *task)
{
	if (task->buffer_size >= task->length)
		return false;
	if (task->command->flags & KW_COMMAND_IS_TRANSFER)
		return !task->nexus->reports_overflow;
	return task->direction == KW_SCSI_DATA_OUT;
}

enum kw_scsi_progress kw_scsi_execute(struct kw_scsi_task *task)
{
	struct kw_scsi_path *path = NULL;

	if (task->epoch != 0) {
		path = find_path_again(task);
		if (!path || !check_reservation(task, path) || !check_protection(task, path))
			return KW_SCSI_OVER;
	}
	if (lacks_buffer(task))
		return end_overrun(task);
	if (task->direction == KW_SCSI_DATA_OUT)
		task->transferred = task->length;
	return list_if_pending(task, task->command->execute(task, path));
}

/*
 * Nearly every command is a READ or WRITE of 10 or 16 bytes with nothing wrong. This describes its
 * I/O without the table. False leaves it to the general way, which has all the errors.
 */
static inline bool parse_plain_transfer(struct kw_scsi_task *task, const struct kw_scsi_path *path)
{
	const uint8_t *cdb = task->cdb;
	bool writes = cdb[0] & 0x02;
	uint64_t lba;
	uint64_t count;
	uint8_t control;

	if ((cdb[0] & ~0x02) == 0x28) {
		lba = kw_get_be(&cdb[2], 4);
		count = kw_get_be(&cdb[7], 2);
		control = cdb[9];
	} else if ((cdb[0] & ~0x02) == 0x88) {
		lba = kw_get_be(&cdb[2], 8);
		count = kw_get_be(&cdb[10], 4);
		control = cdb[15];
	} else {
		return false;
	}
	task->direction = writes ? KW_SCSI_DATA_OUT : KW_SCSI_DATA_IN;
	if (kw_unlikely(path->obstacles || control || cdb[1] & KW_SCSI_PROTECT_BITS ||
			count - 1 >= path->max_transfer_blocks ||
			count * path->block_size != task->buffer_size ||
			task->buffer_direction != task->direction ||
			!kw_scsi_is_in_range(path, lba, count) ||
			(writes && kw_scsi_is_protected(path))))
		return false;
	task->length = task->buffer_size;
	task->transferred = task->buffer_size;
	task->io.type = writes ? KW_IO_WRITE : KW_IO_READ;
	task->io.flags = cdb[1] & KW_SCSI_FUA_BIT ? KW_IO_FUA : 0;
	task->io.iov_count = task->iov_count;
	task->io.iov = task->iov;
	task->io.offset_blocks = lba;
	task->io.block_count = count;
	return true;
}

static __attribute__((noinline)) enum kw_scsi_progress submit_any(struct kw_scsi_task *task)
{
	return kw_scsi_parse(task) == KW_SCSI_OVER ? KW_SCSI_OVER : kw_scsi_execute(task);
}

enum kw_scsi_progress kw_scsi_submit(struct kw_scsi_task *task)
{
	struct kw_scsi_path *path = kw_scsi_path_find(task->nexus, task->lun);

	if (kw_unlikely(!path || !parse_plain_transfer(task, path)))
		return submit_any(task);
	begin(task, path);
	return list_if_pending(task, start_io(task, path, NULL));
}

void kw_scsi_prefetch(const struct kw_scsi_nexus *nexus, uint32_t lun,
		      const uint8_t cdb[KW_SCSI_CDB_SIZE])
{
	const struct kw_scsi_path *path = kw_scsi_path_find(nexus, lun);

	if (path && cdb[0] == 0x28) /* READ (10) */
		kw_bdev_prefetch(path->channel, kw_get_be(&cdb[2], 4));
	else if (path && cdb[0] == 0x88) /* READ (16) */
		kw_bdev_prefetch(path->channel, kw_get_be(&cdb[2], 8));
}

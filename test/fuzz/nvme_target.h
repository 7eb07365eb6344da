/* The NVMe target that inputs are run against, and the commands that they describe. */
#pragma once

#include "fuzz.h"
#include "nvmf/ctrlr.h"
#include "one_thread.h"

#define TARGET_DEPTH 32
#define TARGET_BUFFERS 4
#define TARGET_CAPSULE_SIZE (8 * KW_KIB)
#define TARGET_IO_SIZE (32 * KW_KIB)
#define RAM_BLOCK_SIZE 512
#define RAM_BLOCKS 64
#define RAM_SIZE ((size_t)RAM_BLOCKS * RAM_BLOCK_SIZE)

/*
 *   NSID  Plain subsystem                               With ANA
 *   1     The RAM disk                                  Another RAM disk
 *   2     Holds its I/O until target_release_io()       The same
 *   3     Has 4 KiB blocks and a rate limit
 *   4     Read-only, holds its I/O, shown to host 0
 */
enum target_subsystem {
	TARGET_PLAIN,
	TARGET_WITH_ANA,
	TARGET_DISCOVERY,
};

/* Hosts are numbered. This one must authenticate to the plain subsystem. */
#define KEYED_HOST 2

struct target_role {
	enum target_subsystem subsystem;
	uint8_t host;
	uint16_t qid;
};

extern struct kw_nvmf_transport *target_transport;
extern union kw_address target_address;
/* The RAM disk's memory, which starts as zeros. */
extern uint8_t *target_ram;
/* What a write puts at each offset, unless the input changes its data. */
extern uint8_t target_pattern[RAM_SIZE];

/* Serves through `ops`, but for listening: the caller opens the queues. */
void target_start(const struct kw_nvmf_transport_ops *ops);
/* Once the caller has ended its connections: requires that everything drains, and starts afresh. */
void target_reset(void);

/* False if no disk holds any I/O. */
bool target_release_io(unsigned int index, kw_status status);
void target_release_all_io(void);
/* Does one of the things that an administrator might, while hosts are at work. */
void target_reconfigure(uint8_t choice);

struct target_command {
	struct kw_nvme_cmd cmd;
	bool is_patched; /* Its data is not `target_pattern`. */
	uint8_t data[TARGET_IO_SIZE];
};

/* The command's data length fits it, and a Connect's data is valid, unless the input objects. */
void target_take_command(struct fuzz_input *input, struct target_role role,
			 struct target_command *command);
void target_make_connect(struct target_role role, uint16_t cntlid, uint8_t attributes,
			 struct target_command *command);
void target_make_enable(struct target_command *command);

/* Whether the command may stay unanswered for as long as its host sends nothing more. */
static inline bool target_may_keep(const struct kw_nvme_cmd *cmd)
{
	return cmd->opcode == nvme_admin_async_event || (cmd->flags & KW_CMD_FUSE_MASK) == 1;
}

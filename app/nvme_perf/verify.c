#include "verify.h"

#include "env/env.h"
#include "random.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

/* A unit's state. It is not known before its first write, nor after one that failed. */
#define UNIT_HELD 0x80000000U
#define UNIT_KNOWN 0x40000000U
#define UNIT_WRITES 0x3fffffffU

struct sector {
	uint64_t run;
	uint64_t stream;
	uint64_t offset;
	uint64_t write;
	uint64_t filler[60];
};

static_assert(sizeof(struct sector) == 512, "every block size is a multiple of a sector");

bool perf_verifier_init(struct perf_verifier *verifier)
{
	verifier->units = kw_sparse_alloc(verifier->unit_count * sizeof(*verifier->units));
	return verifier->units != NULL;
}

void perf_verifier_free(struct perf_verifier *verifier)
{
	kw_sparse_free(verifier->units, verifier->unit_count * sizeof(*verifier->units));
}

uint64_t perf_verifier_hold(struct perf_verifier *verifier, uint64_t unit)
{
	while (verifier->units[unit] & UNIT_HELD)
		unit = (unit + 1) % verifier->unit_count;
	verifier->units[unit] |= UNIT_HELD;
	return unit;
}

uint64_t perf_verifier_next_known(const struct perf_verifier *verifier, uint64_t unit)
{
	while (unit < verifier->unit_count && !(verifier->units[unit] & UNIT_KNOWN))
		unit++;
	return unit;
}

static size_t sectors_per_unit(const struct perf_verifier *verifier)
{
	return verifier->unit_size / sizeof(struct sector);
}

static void fill(const struct perf_verifier *verifier, uint64_t unit, size_t index,
		 struct sector *sector)
{
	sector->run = verifier->run;
	sector->stream = verifier->stream;
	sector->offset =
		verifier->base_bytes + unit * verifier->unit_size + index * sizeof(*sector);
	sector->write = verifier->units[unit] & UNIT_WRITES;

	uint64_t word = perf_mix(perf_mix(sector->run ^ sector->offset) ^
				 (sector->stream << 32 | sector->write));
	for (size_t i = 0; i < KW_COUNT_OF(sector->filler); i++) {
		sector->filler[i] = word;
		word += PERF_GOLDEN_RATIO;
	}
}

void perf_verifier_begin_write(struct perf_verifier *verifier, uint64_t unit, void *buffer)
{
	struct sector *sectors = buffer;

	verifier->units[unit] = UNIT_HELD | ((verifier->units[unit] + 1) & UNIT_WRITES);
	for (size_t i = 0; i < sectors_per_unit(verifier); i++)
		fill(verifier, unit, i, &sectors[i]);
}

void perf_verifier_end_write(struct perf_verifier *verifier, uint64_t unit, bool succeeded)
{
	verifier->units[unit] &= ~UNIT_HELD;
	if (succeeded)
		verifier->units[unit] |= UNIT_KNOWN;
}

void perf_verifier_begin_read(const struct perf_verifier *verifier, void *buffer)
{
	/* Or a read that brought no data could pass with what this buffer last wrote. */
	memset(buffer, 0, verifier->unit_size);
}

static int explain(const struct sector *found, const struct sector *wanted, struct kw_error *err)
{
	if (found->run != wanted->run)
		kw_error_set(err, -EILSEQ, "lost write: nothing from this run is there");
	else if (found->stream != wanted->stream)
		kw_error_set(err, -EILSEQ,
			     "misplaced write: it was meant for another namespace or core");
	else if (found->offset != wanted->offset)
		kw_error_set(err, -EILSEQ, "misplaced write: it was meant for byte %" PRIu64,
			     found->offset);
	else if (found->write != wanted->write)
		kw_error_set(err, -EILSEQ, "stale data: it is from write %" PRIu64 " of %" PRIu64,
			     found->write, wanted->write);
	else
		kw_error_set(err, -EILSEQ, "corrupt data: only its label is right");
	kw_error_prefix(err, "the sector at byte %" PRIu64 " is wrong", wanted->offset);
	return -1;
}

int perf_verifier_end_read(struct perf_verifier *verifier, uint64_t unit, const void *buffer,
			   struct kw_error *err)
{
	const struct sector *sectors = buffer;

	verifier->units[unit] &= ~UNIT_HELD;
	if (!buffer || !(verifier->units[unit] & UNIT_KNOWN))
		return 0;
	for (size_t i = 0; i < sectors_per_unit(verifier); i++) {
		struct sector wanted;

		fill(verifier, unit, i, &wanted);
		if (memcmp(&sectors[i], &wanted, sizeof(wanted)) != 0)
			return explain(&sectors[i], &wanted, err);
	}
	verifier->checked++;
	return 0;
}

/* Finds the ABI in a plugin's ELF note. dlopen() would run the file's constructors first. */
#include "plugin/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NOTE_OWNER "Keelway"
#define NOTE_TYPE_ABI 1

/* As KEELWAY_MODULE() writes it. */
struct abi_note {
	Elf64_Nhdr header;
	char owner[sizeof(NOTE_OWNER)];
	uint32_t version;
	uint32_t revision;
};

/* The linker's name for this library's own header. */
extern const Elf64_Ehdr own_header __asm__("__ehdr_start") __attribute__((visibility("hidden")));

static bool read_at(int fd, void *to, size_t length, uint64_t offset)
{
	return pread(fd, to, length, (off_t)offset) == (ssize_t)length;
}

static bool find_note(int fd, const Elf64_Phdr *segment, struct abi_note *note)
{
	uint64_t unit = segment->p_align == 8 ? 8 : 4;

	for (uint64_t at = 0; at + sizeof(*note) <= segment->p_filesz;) {
		if (!read_at(fd, note, sizeof(*note), segment->p_offset + at))
			return false;
		if (note->header.n_type == NOTE_TYPE_ABI &&
		    note->header.n_namesz == sizeof(NOTE_OWNER) &&
		    memcmp(note->owner, NOTE_OWNER, sizeof(NOTE_OWNER)) == 0)
			return true;
		at = kw_round_up(at + sizeof(note->header) + note->header.n_namesz, unit);
		at = kw_round_up(at + note->header.n_descsz, unit);
	}
	return false;
}

static int read_note(int fd, struct abi_note *note, struct kw_error *err)
{
	Elf64_Ehdr header;
	struct stat file;
	bool found = false;

	if (fstat(fd, &file) != 0 || !read_at(fd, &header, sizeof(header), 0) ||
	    memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_type != ET_DYN)
		return kw_fail(err, -ENOEXEC, "it is not a shared library; build it with -shared");
	if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != own_header.e_machine)
		return kw_fail(err, -ENOEXEC, "it is for another processor; build it for this one");

	uint64_t size = file.st_size;

	for (unsigned int i = 0; i < header.e_phnum; i++) {
		Elf64_Phdr segment;

		/* dlopen() would map what is missing, and die of SIGBUS. */
		if (!read_at(fd, &segment, sizeof(segment), header.e_phoff + i * sizeof(segment)) ||
		    segment.p_filesz > size || segment.p_offset > size - segment.p_filesz)
			return kw_fail(err, -ENOEXEC, "the file is cut short; copy it again");
		if (!found && segment.p_type == PT_NOTE)
			found = find_note(fd, &segment, note);
	}
	if (!found)
		return kw_fail(err, -ENOEXEC,
			       "it is not a Keelway plugin, which declares itself with "
			       "KEELWAY_MODULE()");
	return 0;
}

int kw_plugin_check_file(const char *path, struct kw_error *err)
{
	struct abi_note note;
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

	if (fd < 0)
		return kw_fail(err, -errno, "cannot open %s: %s", path, kw_strerror(errno));

	int status = read_note(fd, &note, err);

	close(fd);
	if (status != 0)
		return -1;
	if (note.version != KEELWAY_ABI_VERSION || note.revision > KEELWAY_ABI_REVISION)
		return kw_fail(err, -ENOEXEC,
			       "it was built for ABI %u.%u, but Keelway %s has ABI %d.%d; build it "
			       "again with this Keelway's headers",
			       note.version, note.revision, KW_VERSION, KEELWAY_ABI_VERSION,
			       KEELWAY_ABI_REVISION);
	return 0;
}

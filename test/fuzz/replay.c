/* Stands in for libFuzzer in the ordinary builds: runs each file of a corpus once, as a test. */
#include <dirent.h>
#include <limits.h>
#include <sys/stat.h>

#include "../unit/unit.h"
#include "fuzz.h"

static const char *corpus;

__attribute__((weak)) int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	return 0;
}

static void replay(const char *name)
{
	char path[PATH_MAX];
	struct stat status;

	snprintf(path, sizeof(path), "%s/%s", corpus, name);
	fprintf(stderr, "Replaying %s\n", path);
	FILE *file = fopen(path, "rb");

	fuzz_require(file);
	assert_int_equal(fstat(fileno(file), &status), 0);
	/* Of the exact size, so that AddressSanitizer sees a read past its end. */
	uint8_t *data = malloc(status.st_size);

	fuzz_require(data);
	assert_int_equal(fread(data, 1, status.st_size, file), status.st_size);
	fclose(file);
	LLVMFuzzerTestOneInput(data, status.st_size);
	free(data);
}

static int is_input(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

static void test_corpus(void **state)
{
	struct dirent **entries;
	int count = scandir(corpus, &entries, is_input, alphasort);

	assert_true(count > 0);
	for (int i = 0; i < count; i++) {
		replay(entries[i]->d_name);
		free(entries[i]);
	}
	free((void *)entries);
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {cmocka_unit_test(test_corpus)};

	if (argc != 2) {
		fprintf(stderr, "usage: %s CORPUS-FOLDER\n", argv[0]);
		return 2;
	}
	corpus = argv[1];
	LLVMFuzzerInitialize(&argc, &argv);
	return cmocka_run_group_tests(tests, NULL, NULL);
}

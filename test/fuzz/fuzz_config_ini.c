/* An input is a configuration file. The corpus and the dictionary are of SPDK's old INI format. */
#include "control/control.h"

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	control_prepare();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	check_config(data, size);
	return 0;
}

#include "util/util.h"

#include <stdio.h>
#include <string.h>

bool kw_read_first_line(const char *path, char *line, int size)
{
	FILE *stream = fopen(path, "re");
	bool found = stream && fgets(line, size, stream);

	if (stream)
		fclose(stream);
	if (found)
		*strchrnul(line, '\n') = '\0';
	return found && line[0] != '\0';
}

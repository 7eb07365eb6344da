lib_sources += files('crc32c.c', 'error.c', 'iov.c', 'lines.c', 'log.c')
lib_deps += dependency('libisal')

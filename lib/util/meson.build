lib_sources += files('crc32c.c', 'error.c', 'iov.c', 'log.c')
lib_deps += dependency('libisal')

lib_sources += files('cq.c', 'device.c', 'events.c')
lib_deps += [dependency('libibverbs'), dependency('librdmacm')]

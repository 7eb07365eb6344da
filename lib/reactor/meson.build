lib_sources += files('buffers.c', 'control.c', 'loop.c', 'threads.c')

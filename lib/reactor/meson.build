lib_sources += files('buffers.c', 'control.c', 'loop.c', 'threads.c', 'watchdog.c', 'workers.c')

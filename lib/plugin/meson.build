lib_sources += files('bdev.c', 'calls.c', 'handover.c', 'io.c', 'load.c', 'methods.c', 'note.c', 'threads.c')
lib_deps += cc.find_library('dl', required: false)

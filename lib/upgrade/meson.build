lib_sources += files('give.c', 'take.c')

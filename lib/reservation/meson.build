lib_sources += files('file.c', 'format.c', 'rules.c')

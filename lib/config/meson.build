lib_sources += files('record.c')

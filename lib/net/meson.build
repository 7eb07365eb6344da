lib_sources += files('address.c', 'tcp.c')

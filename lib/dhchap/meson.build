lib_sources += files('arithmetic.c', 'controller.c', 'host.c', 'messages.c', 'policy.c')

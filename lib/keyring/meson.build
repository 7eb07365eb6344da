lib_sources += files('keyring.c', 'keyring_rpc.c', 'secret.c', 'tls_psk.c')

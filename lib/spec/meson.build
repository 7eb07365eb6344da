lib_sources += files('status.c', 'tcp_pdu.c', 'tcp_reader.c', 'transport_id.c')

lib_sources += files(
  'acceptor.c',
  'address.c',
  'descriptors.c',
  'peer_memory.c',
  'places.c',
  'stream.c',
  'tcp.c',
  'tls_handshake.c',
  'tls_kdf.c',
  'tls_psk.c',
)

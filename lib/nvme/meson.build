lib_sources += files(
  'admin.c',
  'attach.c',
  'connection.c',
  'ctrlr.c',
  'discovery.c',
  'fabrics.c',
  'identity.c',
  'namespaces.c',
  'queue.c',
  'tcp/receive.c',
  'tcp/send.c',
  'tcp/socket.c',
)

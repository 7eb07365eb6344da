lib_sources += files(
  'connection.c',
  'decode.c',
  'describe.c',
  'framework_rpc.c',
  'json.c',
  'log_rpc.c',
  'registry.c',
  'request.c',
  'resolve.c',
  'server.c',
)

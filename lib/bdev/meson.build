lib_sources += files(
  'bdev_rpc.c',
  'channel.c',
  'file/aio.c',
  'file/blocking.c',
  'file/file.c',
  'file/queue.c',
  'file/uring.c',
  'file/workers.c',
  'malloc/available.c',
  'malloc/malloc.c',
  'malloc/store.c',
  'null/null.c',
  'registry.c',
  'split.c',
  'stats.c',
)
lib_deps += [cc.find_library('aio'), dependency('liburing')]

lib_sources += files(
  'cache_lines.c',
  'crc32c.c',
  'crypto.c',
  'error.c',
  'first_line.c',
  'iov.c',
  'json.c',
  'log.c',
  'log_crash.c',
  'log_flags.c',
  'log_limit.c',
  'log_queue.c',
  'text.c',
  'utf8.c',
)
lib_deps += dependency('libisal')

lib_sources += files(
  'framework_rpc.c',
  'ini_file.c',
  'ini_sections.c',
  'ini_syntax.c',
  'ini_values.c',
  'json_file.c',
  'json_text.c',
  'load.c',
  'record.c',
  'source.c',
  'tuning_rpc.c',
)

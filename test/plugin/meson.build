# The example is built here too, for the warnings, the linter and the sanitizers.
foreach name, source : {
  'chaos': 'chaos.c',
  'probe': 'probe.c',
  'stall': 'stall.c',
  'cbt': '../../examples/plugin/cbt.c',
}
  shared_library(name, source, name_prefix: '', dependencies: keelway_plugin_dep)
endforeach

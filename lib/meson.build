# Each folder adds its sources, and the libraries that only it needs. A folder may include those
# listed before it.
lib_sources = []
lib_deps = []
shared_deps = [
  dependency('threads'),
  dependency('jansson'),
  dependency('libbsd'),
  dependency('openssl', version: '>=3.0'),
  dependency('uuid'),
  cc.find_library('m'),
]

public_includes = include_directories('../include')

foreach folder : ['util', 'env', 'reactor', 'handover', 'net', 'metrics', 'rdma', 'pci', 'spec', 'rpc', 'config', 'upgrade', 'keyring', 'dhchap', 'reservation', 'nvme', 'bdev', 'scsi', 'plugin', 'nvmf', 'vhost', 'iscsi']
  subdir(folder)
endforeach

symbol_map = configure_file(
  input: 'symbols.map.in',
  output: 'symbols.map',
  configuration: {'VERSION': meson.project_version()},
)

libkeelway = shared_library(
  'keelway',
  lib_sources,
  dependencies: shared_deps + lib_deps,
  include_directories: public_includes,
  # fio unloads its engines while our threads still run, hence nodelete.
  link_args: [
    '-Wl,-Bsymbolic-functions',
    '-Wl,--version-script=' + meson.current_build_dir() / 'symbols.map',
    '-Wl,-z,nodelete',
  ],
  link_depends: symbol_map,
  soversion: 1, # KEELWAY_ABI_VERSION
  install: true,
)

keelway_dep = declare_dependency(
  link_with: libkeelway,
  include_directories: include_directories('.'),
  dependencies: shared_deps,
)

# All that a plugin gets, in the tree as outside it.
keelway_plugin_dep = declare_dependency(
  link_with: libkeelway,
  include_directories: public_includes,
  dependencies: dependency('jansson'),
)
plugin_dir = get_option('libdir') / 'keelway'
# Relative, so that an installation works wherever it is put.
program_rpath = '$ORIGIN/..' / get_option('libdir')

install_emptydir(plugin_dir)
install_headers('../include/keelway/bdev.h', '../include/keelway/module.h', subdir: 'keelway')
import('pkgconfig').generate(
  name: 'keelway',
  description: 'For plugins that add block devices to Keelway',
  libraries: ['-L${libdir}', '-lkeelway'],
  requires: 'jansson',
  variables: {'plugindir': '${libdir}/keelway'},
)

# Each folder adds its sources, and the libraries that only it needs. A folder may include those
# listed before it.
lib_sources = []
lib_deps = []
shared_deps = [
  dependency('threads'),
  dependency('jansson'),
  dependency('libbsd'),
  dependency('uuid'),
  cc.find_library('m'),
]

foreach folder : ['util', 'env', 'reactor', 'net', 'rdma', 'pci', 'spec', 'rpc', 'config', 'nvme', 'bdev', 'nvmf']
  subdir(folder)
endforeach

libkeelway = shared_library(
  'keelway',
  lib_sources,
  dependencies: shared_deps + lib_deps,
  # fio unloads its engines while our threads still run, hence nodelete.
  link_args: ['-Wl,-Bsymbolic-functions', '-Wl,--exclude-libs,ALL', '-Wl,-z,nodelete'],
)

keelway_dep = declare_dependency(
  link_with: libkeelway,
  include_directories: include_directories('.'),
  dependencies: shared_deps,
)

executable(
  'rdma_probe',
  'rdma_probe.c',
  dependencies: [keelway_dep, dependency('libibverbs'), dependency('librdmacm')],
)

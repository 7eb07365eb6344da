executable(
  'rdma_probe',
  'rdma_probe.c',
  dependencies: [keelway_dep, dependency('libibverbs'), dependency('librdmacm')],
)

executable(
  'rdma_host',
  'rdma_host.c',
  dependencies: [keelway_dep, cmocka, dependency('libibverbs'), dependency('librdmacm')],
)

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

shared_module(
  'plain_driver',
  'plain_driver.c',
  name_prefix: '',
  dependencies: dependency('libibverbs'),
  override_options: ['b_sanitize=none'],
)

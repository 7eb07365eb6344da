# Tests start it many times under emulation, so it loads neither our library nor a sanitizer.
executable(
  'rdma_probe',
  'rdma_probe.c',
  dependencies: [
    keelway_dep.partial_dependency(compile_args: true, includes: true),
    dependency('libibverbs'),
    dependency('librdmacm'),
  ],
  override_options: ['b_sanitize=none'],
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

cmocka = dependency('cmocka', required: false, disabler: true)

unit_tests = [
  'util',
  'env',
  'dma',
  'reactor',
  'reactor_threads',
  'buffers',
  'net',
  'tcp_pdu',
  'transport_id',
  'config',
  'rpc',
  'bdev_split',
  'bdev_malloc',
  'bdev_file',
]

foreach name : unit_tests
  program = executable(
    'test_' + name,
    'test_' + name + '.c',
    dependencies: [keelway_dep, cmocka],
    build_by_default: false,
  )
  test(name, program, timeout: 120)
endforeach

test(
  'nvme_perf',
  executable(
    'test_nvme_perf',
    'test_nvme_perf.c',
    nvme_perf_arithmetic,
    dependencies: [keelway_dep, cmocka],
    build_by_default: false,
  ),
)

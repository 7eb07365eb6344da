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

simulated_drive = static_library(
  'simulated_drive',
  'drive/admin.c',
  'drive/bus.c',
  'drive/io.c',
  'drive/pointers.c',
  'drive/queues.c',
  'drive/registers.c',
  dependencies: [keelway_dep, cmocka],
  build_by_default: false,
)

foreach name : ['pcie_data', 'pcie_queues', 'pcie_faults']
  program = executable(
    'test_' + name,
    'test_' + name + '.c',
    link_with: simulated_drive,
    dependencies: [keelway_dep, cmocka],
    build_by_default: false,
  )
  test(name, program, timeout: 120)
endforeach

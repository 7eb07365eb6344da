cmocka = dependency('cmocka', required: false, disabler: true)

unit_tests = [
  'util',
  'env',
  'dma',
  'reactor',
  'reactor_threads',
  'buffers',
  'metrics',
  'net',
  'tls',
  'tcp_pdu',
  'iscsi_text',
  'transport_id',
  'config',
  'kept_rules',
  'rpc',
  'reservation',
  'bdev_pieces',
  'bdev_atomic',
  'bdev_stack',
  'bdev_malloc',
  'bdev_file',
  'bdev_qos',
  'scsi_commands',
  'scsi_tasks',
  'scsi_random',
  'scsi_reservations',
  'vhost',
  'iscsi_reader',
]

# So that a test can make an allocation fail by asking for too much.
may_fail = {'ASAN_OPTIONS': 'allocator_may_return_null=1', 'TSAN_OPTIONS': 'allocator_may_return_null=1'}

foreach name : unit_tests
  program = executable(
    'test_' + name,
    'test_' + name + '.c',
    dependencies: [keelway_dep, cmocka],
    # Or link-time optimisation drops the functions with which a test replaces a library's.
    export_dynamic: true,
    build_by_default: false,
  )
  test(name, program, timeout: 120, env: name == 'config' ? may_fail : {})
endforeach

test(
  'abi',
  executable(
    'test_abi',
    'test_abi.c',
    dependencies: [keelway_plugin_dep, cmocka],
    build_by_default: false,
  ),
)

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

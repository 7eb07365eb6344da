disks = ['disks/command.c', 'disks/disk.c', 'disks/process.c', 'one_thread.c']
control = ['control/common.c', 'control/mutator.c']

# Each target has fuzz_NAME.c, corpus/NAME and perhaps NAME.dict. Its other sources are listed here.
fuzz_targets = {
  # NVMe
  'auth': ['one_thread.c'],
  'nvme_commands': ['nvme_target.c', 'one_thread.c'],
  'nvme_tcp_host': ['nvme_mock.c', 'nvme_wire.c', 'one_thread.c'],
  'nvme_tcp_target': ['nvme_target.c', 'nvme_wire.c', 'one_thread.c'],

  # SCSI and vhost
  'scsi': disks,
  'iscsi': [disks, 'disks/initiator.c'],
  'virtqueue': [disks, 'disks/guest.c'],

  # The control plane
  'rpc': control + ['control/methods.c', 'control/texts.c'],
  'config_json': control + ['control/config.c'],
  'config_ini': control + ['control/config.c'],
  'config_nvmet': control + ['control/config.c'],
  'handover': control + ['control/frames.c', 'control/successor.c', 'one_thread.c'],
}

replay = static_library(
  'replay',
  'replay.c',
  dependencies: [keelway_dep, cmocka],
  build_by_default: false,
)

foreach name, sources : fuzz_targets
  program = executable(
    'fuzz_' + name,
    'fuzz_' + name + '.c',
    sources,
    link_with: get_option('fuzz') ? [] : replay,
    dependencies: [keelway_dep, cmocka],
    link_args: get_option('fuzz') ? '-fsanitize=fuzzer' : [],
    build_by_default: false,
  )
  if not get_option('fuzz')
    test('fuzz_' + name, program, args: meson.current_source_dir() / 'corpus' / name, timeout: 300)
  endif
endforeach

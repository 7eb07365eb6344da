nvmf_tgt = executable(
  'nvmf_tgt',
  'nvmf_tgt.c',
  'nvmf_tgt_options.c',
  'service.c',
  dependencies: keelway_dep,
  install: true,
  install_rpath: program_rpath,
)
nvme_perf_arithmetic = files('nvme_perf/latency.c', 'nvme_perf/random.c', 'nvme_perf/verify.c')
nvme_perf = executable(
  'nvme_perf',
  nvme_perf_arithmetic,
  'nvme_perf/devices.c',
  'nvme_perf/main.c',
  'nvme_perf/options.c',
  'nvme_perf/report.c',
  'nvme_perf/run.c',
  'nvme_perf/stream.c',
  dependencies: keelway_dep,
  install: true,
  install_rpath: program_rpath,
)
executable('loopback_ceiling', 'loopback_ceiling.c')
executable(
  'iscsi_load',
  'iscsi_load.c',
  dependencies: keelway_dep.partial_dependency(includes: true, compile_args: true),
)

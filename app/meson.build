nvmf_tgt = executable('nvmf_tgt', 'nvmf_tgt.c', 'nvmf_tgt_options.c', dependencies: keelway_dep)
nvme_perf_arithmetic = files('nvme_perf/latency.c', 'nvme_perf/random.c', 'nvme_perf/verify.c')
executable(
  'nvme_perf',
  nvme_perf_arithmetic,
  'nvme_perf/devices.c',
  'nvme_perf/main.c',
  'nvme_perf/options.c',
  'nvme_perf/report.c',
  'nvme_perf/run.c',
  'nvme_perf/stream.c',
  dependencies: keelway_dep,
)
executable('loopback_ceiling', 'loopback_ceiling.c')

shared_module(
  'call_counter',
  'call_counter.c',
  name_prefix: '',
  override_options: ['b_sanitize=none', 'b_lto=false'],
)

executable('pcie_load', 'pcie_load.c', link_with: simulated_drive, dependencies: [keelway_dep, cmocka])

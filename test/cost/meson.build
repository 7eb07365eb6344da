foreach name : ['call_counter', 'failing_allocator']
  shared_module(
    name,
    name + '.c',
    name_prefix: '',
    override_options: ['b_sanitize=none', 'b_lto=false'],
  )
endforeach

executable('pcie_load', 'pcie_load.c', link_with: simulated_drive, dependencies: [keelway_dep, cmocka])

lib_sources += files('cpu.c', 'dma.c', 'eal.c', 'guard.c', 'memory.c')

# Only DPDK's include paths are taken, since its other flags would replace our -march. The EAL is
# linked statically, because the shared one loads every driver that is installed.
dpdk = dependency('libdpdk', version: '>= 22.11')
dpdk_includes = run_command('pkg-config', '--cflags-only-I', 'libdpdk', check: true).stdout()
lib_deps += declare_dependency(
  compile_args: dpdk_includes.replace('-I/', '-isystem/').split(),
  link_args: ['-L' + dpdk.get_variable('libdir')],
)
foreach name : ['rte_eal', 'rte_telemetry', 'rte_kvargs']
  lib_deps += cc.find_library(name, static: true, dirs: dpdk.get_variable('libdir'))
endforeach
# Later versions of the EAL need these too.
foreach name : ['rte_log', 'rte_argparse']
  lib_deps += cc.find_library(name, static: true, dirs: dpdk.get_variable('libdir'), required: false)
endforeach
lib_deps += dependency('numa')

# No check for the headers: meson would remember a missing one after its package is installed.
ceph_libraries = [
  cc.find_library('rados', required: get_option('rbd')),
  cc.find_library('rbd', required: get_option('rbd')),
]

if ceph_libraries[0].found() and ceph_libraries[1].found()
  shared_module(
    'rbd',
    files('cluster.c', 'disk.c', 'io.c', 'job.c', 'methods.c', 'settings.c'),
    name_prefix: '',
    dependencies: [keelway_plugin_dep, ceph_libraries],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: plugin_dir,
  )
endif

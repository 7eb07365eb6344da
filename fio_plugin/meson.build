fio_source = meson.project_source_root() / get_option('fio_source')

if not import('fs').is_file(fio_source / 'config-host.h')
  message('Skipping the fio engine: no configured fio source in', fio_source)
  message('To build it, run scripts/fio-headers.sh on that path, then meson setup --reconfigure')
  subdir_done()
endif

# A tree that has been built records its exact version; a release only has the default.
if import('fs').is_file(fio_source / 'FIO-VERSION-FILE')
  fio_version = import('fs').read(fio_source / 'FIO-VERSION-FILE').split('=')[1].strip()
else
  fio_version = import('fs').read(fio_source / 'FIO-VERSION-GEN').split('DEF_VER=')[1].split()[0]
endif

fio = find_program('fio', required: false)
if fio.found()
  installed_fio = run_command(fio, '--version', check: false).stdout().strip()
  if installed_fio != fio_version
    warning('The engine will be for', fio_version, 'and will not load in', installed_fio)
  endif
endif

shared_library(
  'keelway_bdev',
  files('engine.c', 'job.c', 'runtime.c', 'setup.c'),
  name_prefix: '',
  # As system headers, so that our warnings do not apply to them.
  c_args: ['-isystem', fio_source, '-DKW_FIO_VERSION="@0@"'.format(fio_version)],
  dependencies: keelway_dep,
  gnu_symbol_visibility: 'hidden',
  # So that a copy of the engine, or a link to it, still finds the library.
  build_rpath: meson.project_build_root() / 'lib',
  # fio unloads an engine after each job, while ours has threads and an exit handler.
  link_args: '-Wl,-z,nodelete',
  install: true,
  install_dir: get_option('libdir') / 'fio',
  install_rpath: '$ORIGIN/..',
)

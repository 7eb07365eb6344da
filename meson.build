project(
  'keelway',
  'c',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>= 1.0.0',
  default_options: ['c_std=gnu17', 'buildtype=debugoptimized', 'warning_level=2'],
)

cc = meson.get_compiler('c')

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DKW_VERSION="@0@"'.format(meson.project_version()),
  '-fno-semantic-interposition',
  '-fno-plt',
  '-Wformat=2',
  '-Wmissing-prototypes',
  '-Wshadow',
  '-Wstrict-prototypes',
  '-Wvla',
  '-Wno-missing-field-initializers',
  '-Wno-unused-parameter',
  language: 'c',
)
if host_machine.cpu_family() == 'x86_64'
  add_project_arguments('-march=x86-64-v2', language: 'c')
endif

subdir('lib')
subdir('app')
subdir('fio_plugin')
subdir('plugins/rbd')
subdir('scripts')
subdir('man')
subdir('systemd')
subdir('test/plugin')
subdir('test/unit')
subdir('test/fuzz')
subdir('test/cost')
subdir('test/vm')

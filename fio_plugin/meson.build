fio_source = meson.project_source_root() / get_option('fio_source')

if not import('fs').is_file(fio_source / 'config-host.h')
  message('Skipping the fio engine: no configured fio source in', fio_source)
  message('To build it, run scripts/fio-headers.sh on that path, then meson setup --reconfigure')
  subdir_done()
endif

# Under the prefix, where systemd looks for both /usr and /usr/local.
configure_file(
  input: 'keelway.service.in',
  output: 'keelway.service',
  configuration: {'BINDIR': get_option('prefix') / get_option('bindir')},
  install_dir: 'lib/systemd/system',
)
install_data('sysusers.conf', rename: 'keelway.conf', install_dir: 'lib/sysusers.d')

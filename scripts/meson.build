script_dir = get_option('datadir') / 'keelway'

install_subdir('keelway', install_dir: script_dir, exclude_directories: ['__pycache__', 'bench'])
foreach command, script : {'keelway': 'keelway.py', 'keelway-rpc': 'rpc.py'}
  install_data(script, install_dir: script_dir)
  install_symlink(command, install_dir: get_option('bindir'), pointing_to: '..' / script_dir / script)
endforeach

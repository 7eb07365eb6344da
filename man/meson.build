# The manual pages and the completion are made from the programs' own options.
generate = [find_program('python3'), '-B', files('generate.py'), '@OUTPUT@', '@DEPFILE@']
generate_env = {'PYTHONPATH': meson.project_source_root() / 'scripts'}

pages = {'keelway.1': [], 'keelway-rpc.1': []}
# A sanitized program may not start outside the tests' environment.
if meson.can_run_host_binaries() and get_option('b_sanitize') == 'none'
  pages += {'nvmf_tgt.8': ['--program', nvmf_tgt], 'nvme_perf.1': ['--program', nvme_perf]}
endif
foreach page, program : pages
  custom_target(
    page,
    input: page + '.in',
    output: page,
    depfile: page + '.d',
    command: [generate, '--source', '@INPUT@', '--version', meson.project_version(), program],
    env: generate_env,
    install: true,
    install_dir: get_option('mandir') / ('man' + page.split('.')[1]),
  )
endforeach

# bash-completion loads the file that has the command's name.
foreach command : ['keelway', 'keelway-rpc']
  custom_target(
    command + ' completion',
    output: command,
    depfile: command + '.d',
    command: generate,
    env: generate_env,
    install: true,
    install_dir: get_option('datadir') / 'bash-completion/completions',
  )
endforeach

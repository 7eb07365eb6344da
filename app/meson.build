nvmf_tgt = executable('nvmf_tgt', 'nvmf_tgt.c', 'nvmf_tgt_options.c', dependencies: keelway_dep)

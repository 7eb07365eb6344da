microhttpd = dependency('libmicrohttpd', version: '>=0.9.71', required: get_option('metrics'))
lib_sources += files('base_metrics.c', 'listener.c', 'scrape.c', 'text.c')
lib_sources += files(microhttpd.found() ? 'http.c' : 'no_http.c')
lib_deps += microhttpd

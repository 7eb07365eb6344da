/* fio's private headers, which describe exactly one version of it. */
#pragma once

#include <config-host.h>

#include <fio.h>
#include <optgroup.h>

/*
 * Weak, so that a program that only inherits LD_PRELOAD still starts. The engine links with
 * --no-undefined, which catches a symbol that is missing from this list.
 */
#pragma weak __fio_option_is_set
#pragma weak add_file
#pragma weak fio_file_free
#pragma weak fio_version_string
#pragma weak log_err
#pragma weak register_ioengine
#pragma weak segments
#pragma weak thread_number

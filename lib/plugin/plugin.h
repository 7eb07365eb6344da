/* Loading plugins. The rest of this folder implements what include/keelway promises them. */
#pragma once

#include "util/util.h"

/*
 * Takes a path, or a bare name for the plugin directory. Loading one again does nothing. Needs the
 * reactors running, and takes the control lock itself.
 */
int kw_plugin_load(const char *name, struct kw_error *err);
/* The same for each plugin of the predecessor's whose module is not loaded yet. */
int kw_plugins_inherit(struct kw_error *err);

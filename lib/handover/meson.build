lib_sources += files('channel.c', 'descriptors.c', 'fields.c', 'parcel.c', 'parts.c')

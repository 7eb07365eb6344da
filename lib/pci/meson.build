lib_sources += files('access.c', 'iommu.c', 'sysfs.c', 'vfio.c')

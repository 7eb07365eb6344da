lib_sources += files('guard.c', 'iommu.c', 'sysfs.c', 'vfio.c')

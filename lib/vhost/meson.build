lib_sources += files(
  'blk.c',
  'blk_io.c',
  'chain.c',
  'controller.c',
  'controller_rpc.c',
  'handover.c',
  'inflight.c',
  'library.c',
  'memory.c',
  'messages.c',
  'queue.c',
  'queue_control.c',
  'scsi_controller.c',
  'scsi_queues.c',
  'scsi_rpc.c',
  'session.c',
  'signal.c',
  'socket_file.c',
  'vhost_metrics.c',
)

# The vhost library, and what its built-in network device refers to.
foreach name : ['vhost', 'dmadev', 'ethdev', 'net', 'mbuf', 'mempool', 'ring']
  lib_deps += cc.find_library('rte_' + name, static: true, dirs: dpdk.get_variable('libdir'))
endforeach

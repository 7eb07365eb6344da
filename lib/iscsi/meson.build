# What every phase needs.
lib_sources += files('text.c')

# The full feature phase.
lib_sources += files(
  'command.c',
  'management.c',
  'order.c',
  'pools.c',
  'reader.c',
  'receive.c',
  'requests.c',
  'send.c',
  'session.c',
  'session_text.c',
  'slots.c',
)

# Configuration and login.
lib_sources += files(
  'control/access.c',
  'control/auth_rpc.c',
  'control/initiator_rpc.c',
  'control/node_rpc.c',
  'control/objects.c',
  'control/options_rpc.c',
  'control/portal_rpc.c',
  'login/admission.c',
  'login/chap.c',
  'login/connection_rpc.c',
  'login/connections.c',
  'login/discovery.c',
  'login/exchange.c',
  'login/handover.c',
  'login/iscsi_metrics.c',
  'login/keys.c',
  'login/login.c',
  'login/policy.c',
)

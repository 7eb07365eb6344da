/* NVMe as it is on the wire, shared by host and target. No sockets and no clocks. */
#pragma once

#include "spec/command.h"
#include "spec/rdma.h"
#include "spec/tcp_pdu.h"
#include "spec/tcp_reader.h"
#include "spec/transport_id.h"

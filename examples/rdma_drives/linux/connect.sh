#!/bin/sh
# Connects Linux's host to every subsystem. Arguments go to nvme connect.
set -e
nvme connect -n nqn.2018-09.io.spdk:cnode1 -t rdma -a 192.0.2.1 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode2 -t rdma -a 192.0.2.1 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode3 -t rdma -a 192.0.2.1 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode4 -t rdma -a 192.0.2.1 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode5 -t rdma -a 192.0.2.2 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode6 -t rdma -a 192.0.2.2 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode7 -t rdma -a 192.0.2.2 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode8 -t rdma -a 192.0.2.2 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode9 -t rdma -a 192.0.2.3 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode10 -t rdma -a 192.0.2.3 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode11 -t rdma -a 192.0.2.3 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode12 -t rdma -a 192.0.2.3 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode13 -t rdma -a 192.0.2.4 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode14 -t rdma -a 192.0.2.4 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode15 -t rdma -a 192.0.2.4 -s 4420 "$@"
nvme connect -n nqn.2018-09.io.spdk:cnode16 -t rdma -a 192.0.2.4 -s 4420 "$@"

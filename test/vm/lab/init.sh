#!/bin/sh
# The guest's first process. It lays a RAM disk over the outer machine's read-only root, mounts
# the one folder that both may write, and starts the agent. $shared and $agent come from the
# kernel's command line.
set -eu
: "${shared:?}" "${agent:?}"
/bin/busybox --install -s /bin
for module in /modules/*; do
	insmod "$module"
done

plan9=trans=virtio,version=9p2000.L,msize=512000
mkdir /outer /changes /guest
mount -t 9p -o "$plan9,ro,cache=loose" root /outer
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/outer,upperdir=/changes/upper,workdir=/changes/work overlay /guest

mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t configfs configfs /guest/sys/kernel/config
mount -t devtmpfs devtmpfs /guest/dev
mkdir -p /guest/dev/pts /guest/dev/shm /guest/usr/lib/modules
mount -t devpts devpts /guest/dev/pts
mount -t tmpfs tmpfs /guest/dev/shm
mount -t tmpfs tmpfs /guest/run
mount -t 9p -o "$plan9" shared "/guest$shared"
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr
mount -t tmpfs tmpfs /guest/usr/lib/modules
ln -s "$(cat /modules-path)" "/guest/usr/lib/modules/$(uname -r)"
ip link set lo up

export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8
exec /bin/switch_root /guest /usr/bin/python3 -I -S "$agent"

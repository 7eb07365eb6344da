#!/usr/bin/env bash
# usage: scripts/setup.sh [--bench] [--test]
#
# Installs the Debian packages that are missing, as root or through sudo, and makes an optimised
# build in build/. With --test it also installs what the tests need, and warnings become errors.
# With --bench it also installs what scripts/bench.py needs.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

packages=(
	build-essential meson ninja-build pkgconf python3 python3-rich
	libaio-dev libbsd-dev libdpdk-dev libisal-dev libjansson-dev libnuma-dev libnvme-dev
	libibverbs-dev librdmacm-dev libssl-dev liburing-dev uuid-dev libmicrohttpd-dev
	dpkg-dev fio
)
bench_packages=(python3-matplotlib)
test_packages=(
	libcmocka-dev python3-venv groff-base strace
	busybox-static e2fsprogs ibverbs-providers iproute2 kmod nvme-cli qemu-system-x86 xz-utils
	libiscsi-bin open-iscsi sg3-utils
	debhelper systemd
	ceph-mon ceph-osd librados-dev librbd-dev
	prometheus
)
options=(-Dbuildtype=debugoptimized -Db_lto=true)

for_tests=false
for argument; do
	case $argument in
	-h | --help) usage && exit ;;
	--bench) packages+=("${bench_packages[@]}") ;;
	--test) for_tests=true ;;
	*) usage_error "unknown argument $argument" ;;
	esac
done

if $for_tests; then
	install_packages "${packages[@]}" "${test_packages[@]}"
	install_python_tools requirements.txt
	"$VENV/bin/python" "$ROOT/test/vm/run" --prepare
	options+=(-Dwerror=true -Drbd=enabled -Dmetrics=enabled)
else
	install_packages "${packages[@]}"
fi
"$ROOT/scripts/fio-headers.sh" "$ROOT/.deps/fio"
compile "$ROOT/build" "${options[@]}" || die "the build failed"

#!/usr/bin/env bash
# usage: scripts/demo.sh [--keep] [--no-setup]
#
# Builds Keelway, serves a RAM disk over NVMe/TCP on loopback, and verifies and times it with fio.
#
#   --keep       leave the target serving afterwards
#   --no-setup   install and build nothing; use the build in $KEELWAY_BUILD (build by default)
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

NQN=nqn.2016-06.io.spdk:demo
ADDRESS=127.0.0.1
DISK_MIB=128

keep=false setup=true
for argument; do
	case $argument in
	-h | --help) usage && exit ;;
	--keep) keep=true ;;
	--no-setup) setup=false ;;
	*) usage_error "unknown argument $argument" ;;
	esac
done

# Ends a child of this script, if it still runs, and gives its exit status.
stop() {
	kill "$1" 2>/dev/null || true
	wait "$1"
}

clean_up() {
	local status=$?
	trap '' HUP INT PIPE TERM
	[[ -z $fio_pid ]] || stop "$fio_pid" || true
	if [[ -n $target_pid ]] && ! stop "$target_pid"; then
		echo "nvmf_tgt failed. Its log:" >&2
		cat "$work/target.log" >&2 || true
		status=1
	fi
	rm -rf "$work"
	exit $status
}

rpc() {
	"$ROOT/scripts/rpc.py" -s "$work/rpc.sock" "$@"
}

start_target() {
	# In a session of its own, so that --keep outlives the terminal.
	setsid "$build/app/nvmf_tgt" -r "$work/rpc.sock" -m "[$target_cpu]" \
		</dev/null >"$work/target.log" 2>&1 &
	target_pid=$!
	until [[ -S $work/rpc.sock ]]; do
		kill -0 $target_pid 2>/dev/null || exit 1
		sleep 0.05
	done
	quietly rpc -r 25 <<-END
		framework_wait_init
		bdev_malloc_create -b Malloc0 $DISK_MIB 4096
		nvmf_create_transport -t TCP
		nvmf_create_subsystem $NQN -a -s DEMO0001
		nvmf_subsystem_add_ns $NQN Malloc0
	END
}

# Takes the standard port, or the first free one after it.
listen() {
	local refusal
	for port in {4420..4470}; do
		refusal=$(rpc nvmf_subsystem_add_listener $NQN -t tcp -a $ADDRESS -s "$port" 2>&1) && return
	done
	die "cannot listen on any port from 4420 to $port: $refusal"
}

run_fio() {
	cat >"$work/host.json" <<-END
		{"subsystems": [{"subsystem": "bdev", "config": [{
		  "method": "bdev_nvme_attach_controller",
		  "params": {"name": "Nvme0", "trtype": "TCP", "adrfam": "IPv4", "traddr": "$ADDRESS",
		             "trsvcid": "$port", "subnqn": "$NQN"}
		}]}]}
	END
	cat >"$work/demo.fio" <<-END
		[global]
		ioengine=./build/fio_plugin/keelway_bdev.so
		spdk_json_conf=host.json
		filename=Nvme0n1
		thread=1
		cpus_allowed=$fio_cpu
		stonewall

		[verify]
		rw=randwrite
		bsrange=4k-128k
		iodepth=32
		verify=crc32c
		verify_fatal=1
	END
	local depth pattern
	for depth in 1 128; do
		for pattern in randread randwrite; do
			printf '%s\n' "[4 KiB $pattern at depth $depth]" rw=$pattern bs=4k iodepth=$depth \
				norandommap=1 time_based=1 runtime=1
		done
	done >>"$work/demo.fio"

	# fio gives colons and other characters in a path a meaning, so it sees only plain names.
	ln -s "$build" "$work/build"
	env -C "$work" fio --minimal --output=fio.out demo.fio >"$work/fio.log" 2>&1 &
	fio_pid=$!
	if ! wait $fio_pid; then
		cat "$work"/fio.{log,out} >&2 || true
		die "fio failed"
	fi
	fio_pid=
}

# In fio's terse format, a job's figures for writing are 41 fields after those for reading.
report() {
	awk -F ';' -v kib=$((DISK_MIB * 1024)) '
		$1 != 3 { next }
		$3 == "verify" {
			verified = $5 == 0 && $6 == kib && $47 == kib
			if (!verified)
				exit
			printf "Wrote %d MiB, read it back and verified it.\n\n", $6 / 1024
			printf "%-30s %10s %9s %10s %10s\n", "", "IOPS", "MiB/s", "mean (us)", "p99 (us)"
			next
		}
		{
			at = $3 ~ /write/ ? 41 : 0
			split($(30 + at), p99, "=")
			printf "%-30s %10d %9.1f %10.1f %10d\n", $3, $(8 + at), $(7 + at) / 1024,
				$(40 + at), p99[2]
		}
		END { exit !verified }
	' "$work/fio.out" || die "fio did not verify the whole disk: $(<"$work/fio.out")"
}

if $setup; then
	"$ROOT/scripts/setup.sh"
	build=$ROOT/build
else
	build=$(realpath -m "${KEELWAY_BUILD:-$ROOT/build}")
fi
[[ -x $build/app/nvmf_tgt && -f $build/fio_plugin/keelway_bdev.so ]] ||
	die "$build lacks nvmf_tgt or the fio engine; run scripts/setup.sh"

cpus=$(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status)
target_cpu=${cpus%%[-,]*} fio_cpu=${cpus##*[-,]}

target_pid='' fio_pid=''
work=$(mktemp -d -t keelway-demo.XXXXXX)
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 141' PIPE
trap 'exit 143' TERM

start_target
listen
echo "nvmf_tgt, on core $target_cpu, serves a $DISK_MIB MiB RAM disk at $ADDRESS:$port."
echo "Running fio, on core $fio_cpu, for about five seconds."
run_fio
report

printf '\nA Linux host connects with:\n  nvme connect -t tcp -a %s -s %s -n %s\n\n' \
	$ADDRESS "$port" $NQN
if $keep; then
	printf 'The target is still serving. To look at it, and to stop it:\n'
	printf '  %q -s %q nvmf_get_subsystems\n' "$ROOT/scripts/rpc.py" "$work/rpc.sock"
	printf '  kill %d && rm -rf %q\n' "$target_pid" "$work"
	trap - EXIT
else
	echo "Stopping the target. With --keep it goes on serving."
fi

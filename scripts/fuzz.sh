#!/usr/bin/env bash
# usage: scripts/fuzz.sh run NAME [LIBFUZZER OPTION]...
#        scripts/fuzz.sh replay NAME FILE...
#        scripts/fuzz.sh keep NAME
#        scripts/fuzz.sh coverage NAME [PATTERN]
#
# Builds test/fuzz/fuzz_NAME.c in build-fuzz/ with libFuzzer, ASan and UBSan, after installing clang
# if it is missing. Run scripts/setup.sh --test first.
#
#   run        Fuzzes for ten minutes, or -max_total_time=SECONDS. The corpus grows in
#              build-fuzz/corpus/NAME, and a finding is left in build-fuzz/findings
#   replay     Runs these inputs once
#   keep       Fills test/fuzz/corpus/NAME, which the tests replay, with the best few inputs
#   coverage   Counts the lines that both corpora reach in the sources that match a regular
#              expression, by default the target's own in test/fuzz/sources.txt
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

[[ ${1:-} != -h && ${1:-} != --help ]] || { usage && exit; }
(($# >= 2)) || usage_error "a command and a target's name are required"
command=$1 name=$2
shift 2
[[ -f $ROOT/test/fuzz/fuzz_$name.c ]] || usage_error "there is no test/fuzz/fuzz_$name.c"

build=$ROOT/build-fuzz
program=$build/test/fuzz/fuzz_$name
grown=$build/corpus/$name
kept=$ROOT/test/fuzz/corpus/$name

build_target() {
	local compiler=clang-14 flags=(-fprofile-instr-generate -fcoverage-mapping)
	install_packages clang-14 libclang-rt-14-dev llvm-14
	! command -v ccache >/dev/null || compiler="ccache $compiler"
	[[ -f $build/build.ninja ]] || CC=$compiler quietly meson setup "$build" "$ROOT" -Dfuzz=true \
		-Db_sanitize=address,undefined -Db_lundef=false -Doptimization=1 -Drbd=disabled \
		-Dc_args="-fsanitize=fuzzer-no-link -fno-sanitize-recover=all ${flags[*]}" \
		-Dc_link_args="${flags[*]}"
	quietly ninja -C "$build" "test/fuzz/fuzz_$name"
	mkdir -p "$grown" "$kept" "$build/findings"
}

# In a network of its own, which has only loopback, so that no input can reach another machine.
# The sanitizers cannot start where the kernel randomises addresses widely.
fuzz() {
	# shellcheck disable=SC2016 # The inner shell expands it.
	unshare --map-root-user --net sh -c 'ip link set lo up && exec setarch -R "$@"' - \
		"$program" -timeout=60 -artifact_prefix="$build/findings/$name-" "$@"
}

run() {
	local dictionary=()
	[[ ! -f $ROOT/test/fuzz/$name.dict ]] || dictionary=(-dict="$ROOT/test/fuzz/$name.dict")
	fuzz -max_total_time=600 -print_final_stats=1 "${dictionary[@]}" "$@" "$grown" "$kept"
}

keep() {
	mkdir "$scratch/merged"
	quietly fuzz -set_cover_merge=1 -merge_control_file="$scratch/control" "$scratch/merged" \
		"$grown" "$kept"
	python3 "$ROOT/test/fuzz/choose.py" "$scratch/control" "$kept"
}

coverage() {
	local pattern=${1:-$(sed -n "s/^$name  *//p" "$ROOT/test/fuzz/sources.txt")}
	LLVM_PROFILE_FILE=$scratch/%m.profraw quietly fuzz -runs=0 "$grown" "$kept"
	llvm-profdata-14 merge -o "$build/$name.profdata" "$scratch"/*.profraw
	llvm-cov-14 export -format=lcov -summary-only -instr-profile="$build/$name.profdata" \
		"$build/lib/libkeelway.so.1" | awk -F: -v pattern="$pattern" '
		function show(file, reached, lines) {
			printf "%-40s %5d of %5d lines %5.1f%%\n", file, reached, lines, 100 * reached / lines
		}
		$1 == "SF" { file = $2; sub(/.*\/lib\//, "lib/", file) }
		$1 == "LF" { lines = $2 }
		$1 == "LH" && lines && file ~ pattern { show(file, $2, lines); all += lines; reached += $2 }
		END { if (all) show("Total", reached, all); else exit 1 }' || die "no source matches $pattern"
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export LLVM_PROFILE_FILE=/dev/null
export ASAN_OPTIONS=allocator_may_return_null=1:detect_stack_use_after_return=1
export UBSAN_OPTIONS=print_stacktrace=1
export ASAN_SYMBOLIZER_PATH=/usr/lib/llvm-14/bin/llvm-symbolizer

case $command in
run | keep | coverage)
	build_target
	"$command" "$@"
	;;
replay)
	build_target
	fuzz "$@"
	;;
*) usage_error "unknown command $command" ;;
esac

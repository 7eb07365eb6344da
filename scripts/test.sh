#!/usr/bin/env bash
# usage: scripts/test.sh [PART]... [PYTEST ARGUMENT]...
#
# Sets up as scripts/setup.sh --test does, runs the tests, and counts them in its last line.
# With no argument it runs every kind of test in all three builds. Parts narrow that:
#
#   plain, asan, tsan   the builds: optimised; ASan with UBSan; ThreadSanitizer
#   unit, functional    the kinds: cmocka; pytest (under a sanitizer, those marked `sanitize`)
#   vm                  and pytest with a QEMU guest (likewise, but not under ThreadSanitizer)
#   lint                scripts/lint.sh, which runs only when it is named
#
# Other arguments go to pytest, and select the functional tests of the plain build unless a build
# is named: scripts/test.sh asan -k digest
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

builds=() kinds=() lint=false
while (($#)); do
	case $1 in
	-h | --help) usage && exit ;;
	plain | asan | tsan) builds+=("$1") ;;
	unit | functional | vm) kinds+=("$1") ;;
	lint) lint=true ;;
	*) break ;;
	esac
	shift
done
pytest_arguments=("$@")
if (($#)); then
	((${#builds[@]})) || builds=(plain)
	((${#kinds[@]})) || kinds=(functional)
elif ! $lint || ((${#kinds[@]})); then
	((${#builds[@]})) || builds=(plain asan tsan)
fi
((${#kinds[@]})) || kinds=(unit functional vm)

cd "$ROOT"
# Two for each processor, since tests wait about as much as they compute.
workers=$(($(nproc) < 4 ? 2 * $(nproc) : 8))
passed=0 failed=0 skipped=0 summary=()
scratch=$(mktemp -d)
results=$scratch/results
mkdir "$results"
spare_group=
trap '[[ -z $spare_group ]] || kill -- "-$spare_group" 2>/dev/null || true; rm -rf "$scratch"' EXIT

# Runs a command as the stage named $1. A command that runs tests leaves their results in
# $results. A stage that fails with no failed test to show for it counts as one failure.
stage() {
	local start=$SECONDS status=0 counts good bad left_out verdict=ok
	printf '\n=== %s\n' "$1"
	rm -f "$results"/*
	"${@:2}" || status=$?
	counts=$(python3 test/count_results.py "$results") || counts="0 1 0"
	read -r good bad left_out <<<"$counts"
	((status == 0 || bad > 0)) || bad=1
	((bad == 0)) || verdict=FAILED
	passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + left_out))
	summary+=("$(printf '%-18s %-6s %6d %6d %7d %7d' "$1" $verdict "$good" "$bad" "$left_out" \
		$((SECONDS - start)))")
	((bad == 0))
}

finish() {
	printf '\n%-25s %s\n' stage "passed failed skipped seconds"
	printf '%s\n' "${summary[@]}"
	echo "$passed passed, $failed failed, $skipped skipped"
	exit $((failed > 0))
}

# Tests spend much of their time waiting. So the jobs named here, a sanitizer's build or lint, run
# in turn behind them, on processor time that nothing else wants.
start_spare_jobs() {
	local job status
	set -m # For a process group, which the trap can end.
	(
		set +m
		for job; do
			chrt --idle --pid 0 "$BASHPID" || true
			status=0
			run_spare_job "$job" >"$scratch/$job.log" 2>&1 || status=$?
			echo "$status" >"$scratch/$job.status"
		done
	) </dev/null >/dev/null 2>&1 &
	spare_group=$!
	set +m
}

run_spare_job() {
	local sanitizers=thread
	if [[ $1 == lint ]]; then
		KEELWAY_BUILD=$ROOT/build scripts/lint.sh
		return
	fi
	[[ $1 == tsan ]] || sanitizers=address,undefined
	compile "$ROOT/build-$1" -Db_sanitize=$sanitizers -Doptimization=1 \
		-Dc_args=-fno-sanitize-recover=all
}

# Gives a process and its descendants the normal priority again. Only root may.
# shellcheck disable=SC2329 # collect() calls it.
hurry() {
	local child children
	chrt --other --all-tasks --pid 0 "$1" || return 0
	children=$(cat "/proc/$1"/task/*/children) || true
	for child in $children; do
		hurry "$child"
	done
}

# Waits for a spare job, shows its output, and fails unless it succeeded.
# shellcheck disable=SC2329 # stage() calls it.
collect() {
	while [[ ! -s $scratch/$1.status ]] && kill -0 "$spare_group" 2>/dev/null; do
		hurry "$spare_group" 2>/dev/null
		sleep 1
	done
	cat "$scratch/$1.log"
	[[ $(cat "$scratch/$1.status") == 0 ]]
}

# shellcheck disable=SC2329 # stage() calls it.
set_up() {
	scripts/setup.sh --test || return
	# Or each start of a script would compile it, which takes seconds in a guest.
	"$VENV/bin/python" -m compileall -q scripts/keelway || return
	# Now, because pytest will be running from the same environment when lint starts.
	! $lint || (install_python_tools requirements-lint.txt)
}

# shellcheck disable=SC2329 # stage() calls it.
run_unit() {
	local status=0 log=$directory/meson-logs/testlog.json
	rm -f "$log"
	CMOCKA_MESSAGE_OUTPUT=TAP "${launcher[@]}" meson test -C "$directory" --print-errorlogs \
		--num-processes "$workers" || status=$?
	cp "$log" "$results/meson.json" && return "$status"
}

# shellcheck disable=SC2329 # stage() calls it.
run_pytest() {
	KEELWAY_BUILD=$directory "${launcher[@]}" "$VENV/bin/python" -m pytest --quiet --durations=5 \
		--junitxml="$results/pytest.xml" "$@" "${selection[@]}" "${pytest_arguments[@]}"
}

# shellcheck disable=SC2329 # stage() calls it.
run_functional() {
	run_pytest --numprocesses="$workers" --dist=worksteal
}

# One at a time, since a guest keeps two processors busy.
# shellcheck disable=SC2329 # stage() calls it.
run_vm() {
	run_pytest -o testpaths=test/vm
}

test_build() {
	local directory=$ROOT/build launcher=() selection=() kind
	if [[ $1 != plain ]]; then
		directory=$ROOT/build-$1
		selection=(-m sanitize)
		# gcc 12's sanitizers cannot start where the kernel randomises addresses widely.
		if setarch -R true 2>/dev/null; then
			launcher=(setarch -R)
		fi
		stage "$1 build" collect "$1" || return 0
	fi
	for kind in "${kinds[@]}"; do
		[[ "$1 $kind" != "tsan vm" ]] || continue
		stage "$1 $kind" "run_$kind" || true
	done
}

stage set-up set_up || finish
spare_jobs=()
for build in "${builds[@]}"; do
	[[ $build == plain ]] || spare_jobs+=("$build")
done
! $lint || spare_jobs+=(lint)
start_spare_jobs "${spare_jobs[@]}"
for build in "${builds[@]}"; do
	test_build "$build"
done
if $lint; then
	stage lint collect lint || true
fi
spare_group=
finish

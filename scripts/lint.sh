#!/usr/bin/env bash
# usage: scripts/lint.sh [--fix] [FILE or FOLDER]...
#
# Runs clang-format, clang-tidy, ruff, mypy and shellcheck on the named files, or on all of them.
# Warnings are errors. --fix first reformats the files and applies ruff's safe fixes.
#
# The pinned linters are installed into the virtual environment $KEELWAY_VENV (.deps/venv by
# default). clang-tidy takes its flags from the build in $KEELWAY_BUILD (build by default).
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

build=$(realpath -m "${KEELWAY_BUILD:-$ROOT/build}")
fix=false
paths=()
for argument; do
	case $argument in
	-h | --help) usage && exit ;;
	--fix) fix=true ;;
	-*) usage_error "unknown option $argument" ;;
	*)
		[[ -e $argument ]] || usage_error "there is no file $argument"
		paths+=("$(realpath "$argument")")
		;;
	esac
done
cd "$ROOT"
install_python_tools requirements-lint.txt
PATH=$VENV/bin:$PATH

c_files=() c_sources=() python_files=() python_sources=() shell_files=()
listing=$(git -c core.quotePath=off ls-files --cached --others --exclude-standard -- "${paths[@]}")
while IFS= read -r file; do
	[[ -f $file ]] || continue
	case $file in
	*.c) c_files+=("$file") c_sources+=("$file") ;;
	*.h) c_files+=("$file") ;;
	# mypy cannot tell scripts/keelway.py from the package that it starts.
	test/*.py | test/*/run | scripts/keelway.py) python_files+=("$file") ;;
	*.py) python_files+=("$file") python_sources+=("$file") ;;
	*.sh | .ci/run) shell_files+=("$file") ;;
	esac
done <<<"$listing"

# Headers are checked as part of the sources that include them.
tidy() {
	[[ -f $build/build.ninja ]] || die "clang-tidy needs a build in $build; run scripts/setup.sh"
	quietly ninja -C "$build" build.ninja || return
	# clang-tidy comes without the sanitizers' headers, and would choke on the rest of gcc's.
	mkdir -p "$build/lint-include"
	ln -sfn "$(gcc -print-file-name=include)/sanitizer" "$build/lint-include/sanitizer"
	export -f quietly
	# shellcheck disable=SC2016 # The inner shell expands it.
	printf '%s\0' "$@" | xargs -0 -n 1 -P "$(nproc)" bash -c 'quietly "$@"' - \
		clang-tidy --quiet -p "$build" --extra-arg=-Wno-unknown-warning-option \
		--extra-arg=-isystem"$build/lint-include"
}

failed=()

# Runs a linter's command on the files in the array named $2, if there are any.
check() {
	local name=$1
	local -n files=$2
	((${#files[@]})) || return 0
	echo "$name: ${#files[@]} files"
	"${@:3}" "${files[@]}" || failed+=("$name")
}

if $fix; then
	check "clang-format -i" c_files clang-format -i
	check "ruff --fix" python_files ruff check --quiet --fix-only
	check "ruff format" python_files ruff format --quiet
fi
check clang-format c_files clang-format --dry-run --Werror
check "ruff format --diff" python_files ruff format --quiet --diff
check ruff python_files ruff check --quiet
check mypy python_sources mypy --no-error-summary
check shellcheck shell_files shellcheck --external-sources
check clang-tidy c_sources tidy

((${#failed[@]} == 0)) || die "these found faults: ${failed[*]}"

#!/usr/bin/env bash
# Puts the configured source of the installed fio into DIR. An external engine needs fio's private
# headers, which Debian does not package, and they must match the installed program exactly.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

# Copies the machine's binary package sources into $1 as source package sources.
derive_sources() {
	local list parts file
	eval "$(apt-config shell list Dir::Etc::sourcelist/f parts Dir::Etc::sourceparts/d)"
	for file in "$list" "$parts"*.list; do
		if [[ -r $file ]]; then
			sed -nE 's/^[[:space:]]*deb[[:space:]]/deb-src /p' "$file"
			echo
		fi
	done >"$1/all.list"
	for file in "$parts"*.sources; do
		if [[ -r $file ]]; then
			sed -E 's/^Types:.*/Types: deb-src/I' "$file" >"$1/${file##*/}"
		fi
	done
}

# apt-get with its lists and cache in $work, so that it needs no root and changes nothing outside.
private_apt() {
	apt-get -qq -o Dir::Etc::sourcelist=/dev/null -o Dir::Etc::sourceparts="$work/sources" \
		-o Dir::State::lists="$work/lists" -o Dir::Cache="$work/cache" \
		-o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=2 -c "$work/apt.conf" "$@"
}

if [[ $# -ne 1 || -z $1 || $1 == -* ]]; then
	echo "usage: fio-headers.sh DIR" >&2
	exit 2
fi
dir=$(realpath -m -- "$1")
stamp=.keelway-fio-package

# shellcheck disable=SC2016 # The dollars are dpkg-query's.
read -r status version < <(dpkg-query -W -f '${db:Status-Status} ${source:Version}\n' fio 2>/dev/null) || true
[[ ${status:-} == installed ]] || die "the fio package is not installed; run: apt-get install fio"

if [[ -f $dir/$stamp ]]; then
	[[ $(<"$dir/$stamp") != "$version" || ! -f $dir/config-host.h ]] || exit 0
elif [[ -e $dir && -n $(ls -A "$dir") ]]; then
	die "$dir holds files that this script did not put there; name an empty or new directory"
fi

mkdir -p "$(dirname "$dir")"
work=$(mktemp -d "$dir.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/sources" "$work/lists/partial" "$work/cache" "$work/download"
derive_sources "$work/sources"
# These hooks would touch the system's own caches.
printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$work/apt.conf"

echo "Getting the source of fio $version for its headers"
cd "$work/download"
# A third-party repository may offer no sources, which matters only if fio's is then missing.
private_apt update >"$work/log" 2>&1 || true
if ! private_apt source "fio=$version" >>"$work/log" 2>&1; then
	cat "$work/log" >&2
	die "cannot get the source of fio $version; check the network, and that fio is up to date"
fi
cd fio-*/
if ! ./configure --disable-native >"$work/log" 2>&1; then
	cat "$work/log" >&2
	die "fio's configure script failed; check that build-essential is installed"
fi
echo "$version" >"$stamp"

rm -rf "$dir"
mv "$PWD" "$dir"

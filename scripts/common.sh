# shellcheck shell=bash
# What the scripts in this folder share. Source it; it is not a command.

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
VENV=$(realpath -m "${KEELWAY_VENV:-$ROOT/.deps/venv}")

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

# Prints the comment at the top of the running script.
usage() {
	sed -n '2,/^[^#]/s/^# \?//p' "$ROOT/scripts/${0##*/}"
}

usage_error() {
	echo "${0##*/}: $*; see ${0##*/} --help" >&2
	exit 2
}

# Runs a command, and shows its output only if it fails.
quietly() {
	local output
	output=$("$@" 2>&1) && return
	echo "$output" >&2
	return 1
}

# Runs a command, as root, during which packages start no services and enable none for the next
# boot: Ceph's and open-iscsi's would. A machine that has a policy on starting them keeps it.
# shellcheck disable=SC2016 # The inner shell expands it.
WITHOUT_SERVICES=(bash -c '
	policy=/usr/sbin/policy-rc.d
	if [[ ! -e $policy && ! -L $policy ]]; then
		trap "rm -f $policy" EXIT
		printf "#!/bin/sh\nexit 101\n" >$policy && chmod 755 $policy || exit
	fi
	enabled() { find /etc/systemd/system -type l ! -lname /dev/null 2>/dev/null | sort; }
	before=$(enabled)
	"$@"
	status=$?
	comm -13 <(echo "$before") <(enabled) | xargs -r -d "\n" rm -f
	exit $status' -)

# Installs those of the named Debian packages that are missing.
install_packages() {
	local package missing=() as_root=()
	command -v dpkg-query >/dev/null ||
		die "this is not a Debian system; install the equivalents of $* and build with meson"
	for package; do
		# shellcheck disable=SC2016 # The dollar is dpkg-query's.
		[[ $'\n'$(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>&1) == *$'\n'installed* ]] ||
			missing+=("$package")
	done
	((${#missing[@]})) || return 0

	if ((EUID != 0)); then
		command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
		as_root=(sudo)
	fi
	local apt=("${as_root[@]}" "${WITHOUT_SERVICES[@]}" env DEBIAN_FRONTEND=noninteractive
		apt-get -y -o DPkg::Lock::Timeout=300 -o Acquire::Retries=2)
	echo "Installing ${missing[*]}"
	# One unreachable repository fails the update, but need not hold anything that we want.
	quietly "${apt[@]}" update || true
	quietly "${apt[@]}" install --no-install-recommends "${missing[@]}" ||
		die "cannot install ${missing[*]}; apt-get's reason is above"
}

# Makes sure that the virtual environment holds what a requirements file in test/ pins.
install_python_tools() {
	local wanted=$ROOT/test/$1 installed=$VENV/$1
	cmp -s "$wanted" "$installed" && return
	install_packages python3-venv
	echo "Installing the Python packages of test/$1 into $VENV"
	# The distribution's Python, because that is what users run our scripts with.
	[[ -x $VENV/bin/pip ]] || /usr/bin/python3 -m venv "$VENV" || die "cannot create $VENV"
	quietly "$VENV/bin/python" -m pip install --requirement "$wanted" ||
		die "cannot install test/$1; pip's reason is above"
	cp "$wanted" "$installed"
}

# Configures the build in $1 with the meson options that follow, and compiles it.
compile() {
	local again=()
	[[ ! -f $1/build.ninja ]] || again=(--reconfigure)
	echo "Building in $1"
	quietly meson setup "${again[@]}" "${@:2}" "$1" "$ROOT" || return
	if [[ -t 1 ]]; then
		ninja -C "$1"
	else
		quietly ninja -C "$1"
	fi
}

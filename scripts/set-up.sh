#!/usr/bin/env bash
# Installs the system packages that `make run` or `make test` needs, and makes .venv.
set -euo pipefail

needs=${1:?usage: set-up.sh run|test}

refuse() {
  echo "$*" >&2
  exit 1
}

# Rule out what torch has no wheel for, before anything is installed.
if [ "$(uname)" = Darwin ]; then
  # Under Rosetta, `uname -m` would say x86_64.
  [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ] ||
    refuse "torch has no wheel for an Intel Mac. A Mac with Apple silicon is needed."
  macos=$(sw_vers -productVersion)
  [ "${macos%%.*}" -ge 14 ] || refuse "torch has no wheel for macOS $macos. Install macOS 14 or later."
  machine=arm64
  newest=15
  wanted="an arm64 Python from 3.11 to 3.$newest"
  advice="Install one, outside Rosetta: /opt/homebrew/bin/brew install python@3.13"
else
  machine=$(uname -m)
  [ "$machine" = x86_64 ] || [ "$machine" = aarch64 ] ||
    refuse "torch has no wheel for $machine. An x86-64 or 64-bit Arm machine is needed."
  # The Makefile takes an older torch here than on a Mac.
  newest=14
  wanted="a Python from 3.11 to 3.$newest"
  advice="Install one, or name it in PYTHON."
fi

has_wheels() {
  "$1" -c "import platform, sys
sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, $newest) or platform.machine() != '$machine')" 2>/dev/null
}

python=$(command -v "${PYTHON:-python3}" || true)
if [ -n "${PYTHON:-}" ] && ! has_wheels "$python"; then
  echo "torch needs $wanted, which PYTHON=$PYTHON is not. Looking for another." >&2
fi
# The python3 that comes with macOS is too old.
for candidate in python3 python3.13 python3.12 python3.11 python3.14 python3.15; do
  has_wheels "$python" || python=$(command -v "$candidate" || true)
done
has_wheels "$python" || refuse "torch needs $wanted, and none was found. $advice"

install_with_apt() {
  local absent=() sudo=
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || absent+=("$package")
  done
  [ ${#absent[@]} -gt 0 ] || return 0
  echo "Installing ${absent[*]}"
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${absent[@]}"
}

if [ "$(uname)" = Darwin ]; then
  xcode-select -p >/dev/null 2>&1 ||
    refuse "Apple's command line tools are missing. Run: xcode-select --install"
  # Go's sources hold the text on which quality is measured.
  if [ "$needs" = test ] && command -v brew >/dev/null && [ ! -d /opt/homebrew/opt/go ]; then
    brew install --quiet go
  fi
elif command -v apt-get >/dev/null; then
  packages=(g++)
  if [ "$(dirname "$python")" = /usr/bin ]; then
    packages+=("$(basename "$python")-venv" "$(basename "$python")-dev")
  fi
  if [ "$needs" = test ]; then
    # The simulator, the macOS link, the NEON kernels, and the text on which quality is measured.
    packages+=(clang-19 libclang-rt-19-dev lld-19 qemu-user golang-src)
    [ "$(uname -m)" = aarch64 ] || packages+=(g++-aarch64-linux-gnu)
  fi
  install_with_apt "${packages[@]}"
else
  echo "No apt-get here, so system packages are left to you; see docs/internals.md#developing." >&2
fi

if [ -x .venv/bin/pip ] && has_wheels .venv/bin/python; then
  exit 0
fi
if [ -e .venv ]; then
  echo "Replacing .venv, which lacks pip or $wanted." >&2
  rm -rf .venv
fi
"$python" -m venv .venv || {
  rm -rf .venv
  refuse "$python could not make .venv. Install its venv module, or name another Python in PYTHON."
}

#!/usr/bin/env bash
# Installs the system packages that `make run` or `make test` needs, and makes .venv.
set -euo pipefail

needs=${1:?usage: set-up.sh run|test}
python=$(command -v "${PYTHON:-python3}" || true)
is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
# The python3 that comes with macOS is too old.
for candidate in python3.13 python3.12 python3.11 python3.14; do
  is_recent "$python" || python=$(command -v "$candidate" || true)
done
if ! is_recent "$python"; then
  echo "Python 3.11 or later was not found. Install it (on a Mac: brew install python@3.13)." >&2
  exit 1
fi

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
  if ! xcode-select -p >/dev/null 2>&1; then
    echo "Apple's command line tools are missing. Run: xcode-select --install" >&2
    exit 1
  fi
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

[ -x .venv/bin/pip ] || "$python" -m venv .venv

# Sourced by the other scripts. require_toolchain sets $python.

fail() {
  echo "$*" >&2
  exit 1
}

require_toolchain() {
  command -v "${CXX:-c++}" >/dev/null || fail "Foredraft needs a C++17 compiler, GCC or Clang, \
and ${CXX:-c++} was not found. Install one (apt install g++, dnf install gcc-c++, or \
xcode-select --install), or name it in CXX."

  for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
    "$python" -c 'import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info < (3, 11) or not os.path.isfile(sysconfig.get_path("include") + "/Python.h"))
' 2>/dev/null && return
  done
  fail "Foredraft needs Python 3.11 or newer, with venv and the C headers. Install them \
(apt install python3-venv python3-dev), or name an interpreter in PYTHON."
}

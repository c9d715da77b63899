# shellcheck shell=bash disable=SC2034,SC2154
# The set-up steps of ./run and .ci/run, which set $root and $build. All output goes to standard
# error, and a step that fails ends the script with status 3: nothing was checked.

build_packages=(g++ cmake ninja-build ccache git ca-certificates libboost-context-dev libcli11-dev
  libdlpack-dev libeigen3-dev libfmt-dev libgmock-dev libgtest-dev librandom123-dev
  librapidcheck-dev libspdlog-dev libtomlplusplus-dev nlohmann-json3-dev zlib1g-dev)
test_packages=(python3 python3-venv python3-dev qemu-user)

die() {
  echo "error: $*" >&2
  exit 3
}

# Installs those that are missing. One that this release lacks is left to CMake, which downloads it.
install_packages() {
  command -v dpkg-query >/dev/null || return 0
  local package missing=() available=() sudo=()
  for package in "$@"; do
    grep -sqxF "$package" "$build/unavailable-packages" && continue
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  echo "Installing: ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq >&2 || die "apt-get update failed"
  mkdir -p "$build"
  for package in "${missing[@]}"; do
    if apt-get install --simulate "$package" >/dev/null 2>&1; then
      available+=("$package")
    else
      echo "This system has no package $package" >&2
      echo "$package" >>"$build/unavailable-packages"
    fi
  done
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${available[@]}" >&2 || die "apt-get install failed"
}

# install_python VENV PIP_ARGUMENTS...
install_python() {
  local venv=$1
  shift
  if [[ ! -x $venv/bin/pip ]]; then
    echo "Installing Python packages into $venv" >&2
    python3 -m venv "$venv" >&2 || die "cannot make $venv"
  fi
  "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@" >&2 ||
    die "pip install failed"
}

# install_nvcc FOLDER makes FOLDER/cuda a CUDA Toolkit, from NVIDIA's wheels.
install_nvcc() {
  install_python "$1" 'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*'
  ln -sfn "$1"/lib/python3*/site-packages/nvidia/cu13 "$1/cuda"
  ln -sfn lib "$1/cuda/lib64"
  ln -sf libcudart.so.13 "$1/cuda/lib/libcudart.so"
}

configure() {
  if command -v ccache >/dev/null; then
    export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  fi
  # Only a new build folder gets this, so that a developer's own choice stays.
  [[ -f $build/CMakeCache.txt ]] || set -- -DATTNCHECK_UNITY=ON "$@"
  cmake -S "$root" --preset default --log-level=NOTICE "$@" >&2 || die "CMake could not configure"
}

compile() {
  local log
  log=$(ninja -C "$build" -n "$@" 2>&1) && [[ $log == *"no work to do"* ]] && return 0
  ninja -C "$build" "$@" >&2 || die "the build failed"
}

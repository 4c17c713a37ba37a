#!/bin/sh
# Run the kernel tests on an emulated processor: emulate.sh CPU [pytest arguments]. Needs Debian and its qemu-user.
# PYTHON is the interpreter for x86 processors. For Arm, Debian's own is unpacked into build/arm64 on first use.
set -eu
cd "$(dirname "$0")/.."
cpu=$1
shift
python=${PYTHON:-python3}
arm=$PWD/build/arm64
unset OPENBLAS_CORETYPE # it would name the real processor

unpack_arm() {
    mkdir -p "$arm/apt/lists/partial" "$arm/apt/archives/partial"
    : > "$arm/apt/status"
    # apt gets a state of its own, so nothing is installed on this machine.
    set -- -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State="$arm/apt" -o Dir::State::status="$arm/apt/status" -o Dir::Cache="$arm/apt"
    apt-get "$@" update || echo "Some package lists could not be fetched; Debian's own are enough."
    apt-get "$@" install --yes --download-only --no-install-recommends python3 libstdc++6
    for package in "$arm"/apt/archives/*.deb; do dpkg -x "$package" "$arm"; done
    version=$(readlink "$arm/usr/bin/python3" | sed s/python//)
    "$python" -m pip install --quiet --no-warn-conflicts --disable-pip-version-check --target "$arm/site" --only-binary :all: \
        --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 numpy llvmlite ml_dtypes platformdirs pytest
    touch "$arm/.unpacked"
}

case $cpu in
cortex-*)
    test -e "$arm/.unpacked" || unpack_arm
    export PYTHONPATH="$PWD/src:$arm/site" PYTHONHOME="$arm/usr"
    exec qemu-aarch64 -cpu "$cpu" -L "$arm" "$arm/usr/bin/python3" -m pytest "$@"
    ;;
*)
    exec qemu-x86_64 -cpu "$cpu" "$(command -v "$python")" -m pytest "$@"
    ;;
esac

# shellcheck shell=bash
# What the scripts share: where things are, installing what is missing, and building.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Other builds and downloaded tools go beside it, in "$build-NAME".
build=$(realpath -m "${NORMFUSE_BUILD_DIR:-$root/build}")
jobs=${NORMFUSE_JOBS:-$(nproc)}

say() {
    printf '\n==> %s\n' "$*"
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

is_installed() {
    dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
}

# Installs those of the Debian packages that are missing. PACKAGE=COMMAND also counts as present
# when the command is on the PATH.
need_packages() {
    local item missing=() as_root=(env)
    for item; do
        [[ $item == *=* ]] && has "${item#*=}" && continue
        is_installed "${item%=*}" || missing+=("${item%=*}")
    done
    ((${#missing[@]})) || return 0
    if ! has apt-get; then
        say "There is no apt-get, so this assumes your system's equivalents of: ${missing[*]}"
        return 0
    fi
    if ((EUID != 0)); then
        has sudo || die "there is no sudo; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo env)
    fi
    say "Installing with apt-get: ${missing[*]}"
    # One broken source of many need not stop the installation.
    "${as_root[@]}" apt-get -qq update || true
    "${as_root[@]}" DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install -y --no-install-recommends "${missing[@]}"
}

# Installs each NAME==VERSION that is missing in a virtual environment, and puts that on the PATH.
need_python_tools() {
    local venv=$build-venv item missing=()
    for item; do
        compgen -G "$venv/lib/*/site-packages/${item/==/-}.dist-info" >/dev/null || missing+=("$item")
    done
    if ((${#missing[@]})); then
        python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
        say "Installing with pip in $venv: ${missing[*]}"
        [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check "${missing[@]}"
    fi
    PATH=$venv/bin:$PATH
}

# What a build needs, and any further packages.
need_build_tools() {
    need_packages gcc=cc libc6-dev meson=meson ninja-build=ninja pkg-config=pkg-config \
        opencl-c-headers "$@"
    # Ubuntu 22.04's is older than 1.0.
    if [[ $(meson --version) == 0.* ]]; then
        need_python_tools meson==1.0.1
    fi
}

# The compiler for C++ checks the header, and PoCL runs OpenCL where there is no GPU. With OpenBLAS
# and CLBlast, products are tested through them as well as through the built-in kernels, and our
# declarations against their headers. The fake CUDA driver unpacks the kernels with zstd, and the
# Llama example reads JSON with Jansson.
need_test_tools() {
    need_build_tools g++=c++ libcmocka-dev pocl-opencl-icd libopenblas-pthread-dev libclblast-dev \
        libzstd-dev libjansson-dev
}

# What it takes to make a virtual environment and build an extension module in it.
need_python_headers() {
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
        need_packages python3-dev
}

# The compute capabilities of the GPUs that the CUDA back end can run on, as "86,90".
gpu_architectures() {
    { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
        awk '$1 + 0 >= 7.5 { print $1 * 10 }' | sort -nu | paste -sd,
}

# Puts NVIDIA's compiler packages, in the versions that pip builds with, on the PATH.
need_packaged_nvcc() {
    local pins
    mapfile -t pins < <(grep -oE 'nvidia-[a-z-]+==[0-9.]+' "$root/pyproject.toml" | tr - _)
    need_packages g++=c++
    need_python_tools "${pins[@]}"
    PATH=$(echo "$build"-venv/lib/*/site-packages/nvidia/cu13/bin):$PATH
}

# Makes clang the compiler of new builds, with its OpenMP and sanitizer runtimes, and installs any
# further packages. The version is that of the linters.
need_clang() {
    need_build_tools clang-14 libomp-14-dev "$@"
    # Ubuntu 22.04 has the runtimes in the compiler's own packages.
    [[ -d $(clang-14 -print-resource-dir)/lib/linux ]] || need_packages libclang-rt-14-dev
    export CC=clang-14 CXX=clang++-14
}

# configure DIRECTORY [MESON-OPTION...]
configure() {
    local directory=$1 options=("${@:2}")
    if [[ -n ${NORMFUSE_ONNX_CASES:-} ]]; then
        [[ -d $NORMFUSE_ONNX_CASES ]] || die "NORMFUSE_ONNX_CASES is no folder: $NORMFUSE_ONNX_CASES"
        options+=("-Donnx_cases=$(realpath "$NORMFUSE_ONNX_CASES")")
    fi
    if [[ -f $directory/build.ninja ]]; then
        # What was missing the last time may have been installed since.
        meson configure --clearcache "$directory" >/dev/null
        options+=(--reconfigure)
    fi
    say "Configuring $directory"
    meson setup "${options[@]}" "$directory" "$root"
}

# compile DIRECTORY [TARGET...]
compile() {
    say "Building in $1"
    ninja -j "$jobs" -C "$@"
}

# run_tests DIRECTORY [MESON-TEST-OPTION...]
run_tests() {
    say "Testing in $1"
    meson test --no-rebuild --print-errorlogs --num-processes "$jobs" -C "$@"
}

# run_checks NAME...: runs each function check_NAME, whichever fail. Each has a shell of its own,
# which stops at its first error; a call inside `if` or before `||` would not.
run_checks() {
    local check status failed=()
    for check; do
        has "check_$check" || die "unknown check '$check'"
    done
    for check; do
        say "$check"
        set +e
        (
            set -e
            "check_$check"
        )
        status=$?
        set -e
        ((status == 0)) || failed+=("$check")
    done
    ((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
}

# tidy BUILD-DIRECTORY PATHSPEC...: clang-tidy over those of the files that the build compiles.
# The analyzer gets a quarter of its usual budget for each function, to fit CI's time.
tidy() {
    local file
    # Clang refuses this flag of GCC's.
    mkdir -p "$1/tidy"
    sed 's/ -fsched-pressure//' "$1/compile_commands.json" >"$1/tidy/compile_commands.json"
    git ls-files --cached --others --exclude-standard "${@:2}" | while read -r file; do
        if grep -qF "/$file\"" "$1/compile_commands.json"; then echo "$file"; fi
    done | xargs -n 1 -P "$jobs" clang-tidy-14 --quiet -p "$1/tidy" \
        --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-ignored-optimization-argument \
        --extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=60000} 2>&1 |
        sed -E '/^[0-9]+ warnings? generated/d'
}

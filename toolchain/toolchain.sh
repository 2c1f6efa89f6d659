# Gets the compilers and libraries that troupe is built with. ./dev sources this, from the checkout's root.
#
# TROUPE_TOOLCHAIN says where they come from:
#
#   apt      the system's packages, which are installed as needed
#   conda    conda-forge's, in build/conda, which needs no root
#   system   whatever is there: nothing is installed, and CMake says what is missing

build_packages=(
    build-essential cmake ninja-build pkg-config protobuf-c-compiler libprotobuf-c-dev libprotobuf-dev
    libgrpc-dev libc-ares-dev libre2-dev libssl-dev libblis-serial-dev libyaml-dev libjansson-dev
    zlib1g-dev libdeflate-dev libzip-dev libfast-float-dev libunistring-dev
    libxxhash-dev libdw-dev libsqlite3-dev libevent-dev libcmocka-dev python3-dev
)

missing_packages() {
    local package
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || echo "$package"
    done
}

# Earlier releases have too old a gRPC.
apt_has_the_libraries() (
    command -v apt-get >/dev/null && source /etc/os-release || return 1
    local release=${VERSION_ID:-99} # Debian's testing has none
    [[ $ID == debian && ${release%%.*} -ge 12 || $ID == ubuntu && ${release%%.*} -ge 24 ]]
)

has_system_libraries() {
    apt_has_the_libraries && [[ -z $(missing_packages "${build_packages[@]}") ]]
}

can_be_root() {
    ((EUID == 0)) || sudo -n true 2>/dev/null || [[ -t 0 && " $(id -Gn) " == *" sudo "* ]]
}

default_toolchain() {
    if apt_has_the_libraries && can_be_root; then
        echo apt
    elif has_system_libraries; then
        echo system
    else
        echo conda
    fi
}

# need PACKAGE...
need() {
    [[ $toolchain == apt ]] || return 0
    local missing=($(missing_packages "$@")) root=()
    ((${#missing[@]})) || return 0

    echo "Installing ${missing[*]}" >&2
    ((EUID == 0)) || root=(sudo)
    local apt=("${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update >&2 || echo "Not every package list could be updated; trying with those that were" >&2
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_environment NAME LIST [SPEC...]
# Makes build/conda/NAME from toolchain/conda/LIST.txt, unless it is up to date. It names its own path, so a
# checkout that has moved needs a new one.
conda_environment() {
    local folder=$PWD/build/conda/$1 list=toolchain/conda/$2.txt client
    local specs
    mapfile -t specs < <(sed 's/ *#.*//; /^$/d' "$list")
    specs+=("${@:3}")
    [[ $(cat "$folder/specs.txt" 2>/dev/null) != "$folder ${specs[*]}" ]] || return 0

    client=$(type -P micromamba "${MAMBA_EXE:-mamba}" "${CONDA_EXE:-conda}" | sed -n 1p) || true
    [[ -n $client ]] || {
        echo "Building troupe on conda-forge's libraries needs micromamba, mamba or conda on the PATH." \
            "None needs root. docs/install.md has the other ways to install." >&2
        exit 1
    }
    echo "Installing $list into build/conda/$1" >&2
    rm -rf "$folder"
    CONDA_OVERRIDE_GLIBC=2.28 "$client" create --quiet --yes --prefix "$folder" --override-channels \
        --channel conda-forge "${specs[@]}" >&2
    echo "$folder ${specs[*]}" >"$folder/specs.txt"
}

# From here on, CMake finds those compilers and libraries. conda's own activation would also set flags for
# optimisation, which the results' bits depend on.
use_conda() {
    [[ $(uname -sm) == "Linux x86_64" ]] || { echo "troupe's conda-forge build is for Linux on x86-64" >&2 && exit 1; }
    conda_environment build build
    conda_environment protobuf-c protobuf-c

    local main=$PWD/build/conda/build other=$PWD/build/conda/protobuf-c
    export PATH=$main/bin:$PATH CMAKE_PREFIX_PATH=$main:$other
    export CC=$main/bin/x86_64-conda-linux-gnu-gcc CXX=$main/bin/x86_64-conda-linux-gnu-g++
    export CUDAHOSTCXX=$CXX CFLAGS="-isystem '$main/include'" CXXFLAGS="-isystem '$main/include'"
    export LDFLAGS="-L'$main/lib' -L'$other/lib' -Wl,-rpath,'$main/lib:$other/lib',-rpath-link,'$main/lib:$other/lib'"
    export PKG_CONFIG_LIBDIR=$main/lib/pkgconfig:$main/share/pkgconfig:$other/lib/pkgconfig PKG_CONFIG_PATH=
}

need_toolchain() {
    case $toolchain in
    apt) need "${build_packages[@]}" ;;
    conda) [[ ${CMAKE_PREFIX_PATH:-} == "$PWD/build/conda/"* ]] || use_conda ;;
    system) ;;
    *) echo "TROUPE_TOOLCHAIN is '$toolchain', and must be apt, conda or system" >&2 && exit 2 ;;
    esac
}

# NVIDIA's headers for trainer.fused_kernels. Their wheel's other files and its dependencies are not wanted.
need_cudnn_frontend() {
    local wanted=nvidia-cudnn-frontend==1.35.1 folder=build/cudnn-frontend
    [[ $(cat $folder/requirements.txt 2>/dev/null) != "$wanted" ]] || return 0
    need python3 python3-venv
    echo "Installing $wanted into $folder" >&2
    rm -rf $folder
    python3 -m venv $folder/pip
    if $folder/pip/bin/pip download --quiet --no-deps --only-binary :all: --dest $folder/pip $wanted >&2; then
        python3 -m zipfile --extract $folder/pip/*.whl $folder/pip/wheel
        mv $folder/pip/wheel/include $folder
        echo $wanted >$folder/requirements.txt
    fi # otherwise CMake says what is missing
    rm -rf $folder/pip
}

has_cuda_toolkit() {
    command -v nvcc >/dev/null || [[ -d ${CUDAToolkit_ROOT:-/usr/local/cuda} ]]
}

toolchain=${TROUPE_TOOLCHAIN:-$(default_toolchain)}

#!/usr/bin/env bash
# usage: wheel.sh FOLDER    Makes the self-contained wheel there, on conda-forge's libraries, and prints its path.
set -euo pipefail
out=$(realpath -m "$1")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
TROUPE_TOOLCHAIN=conda
source toolchain/toolchain.sh

work=$PWD/build/wheel
tree=$work/unpacked

# cuda_module CUDA_VERSION FILE
# It has its own C++ runtime, hidden, so that it needs none of the wheel's libraries and keeps its run path.
cuda_module() {
    local name=cuda-$1
    local toolkit=$PWD/build/conda/$name
    conda_environment "$name" cuda "cuda-version=$1"
    need_cudnn_frontend
    cmake -S . -B "$work/$name" -G Ninja --log-level=NOTICE -DBUILD_TESTING=OFF -DTROUPE_FOR_WHEEL=ON \
        -DCUDAToolkit_ROOT="$toolkit/targets/x86_64-linux" -DCMAKE_CUDA_COMPILER="$toolkit/bin/nvcc" \
        -DNCCL_ROOT="$toolkit" -DCUDNN_ROOT="$toolkit" -DTROUPE_CUDNN_FRONTEND="$PWD/build/cudnn-frontend/include" \
        -DCMAKE_MODULE_LINKER_FLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"
    cmake --build "$work/$name" --target sdpa cuda_module # the first exists only with the fused kernels
    cmake --install "$work/$name" --component cuda --prefix "$work/$name/installed" --strip
    install -D "$work/$name/installed/lib/troupe/devices/cuda.so" "$tree/troupe/_native/lib/troupe/devices/$2"
}

build() {
    use_conda
    rm -rf "$tree" "$work"/*.whl "$work/repaired"
    SKBUILD_BUILD_DIR=$work/main SKBUILD_CMAKE_DEFINE=TROUPE_CUDA=OFF \
        python -c 'import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])' "$work"
    wheel unpack "$work"/*.whl --dest "$work/new"
    mv "$work/new"/* "$tree"
    rm "$work"/*.whl

    if [[ ${TROUPE_CUDA:-ON} != OFF ]]; then
        cuda_module 13.0 cuda.so
        cuda_module 12.6 cuda12.so
    fi
    python toolchain/bundle.py "$tree" "$work/libraries" build/conda/build build/conda/protobuf-c
    wheel pack "$tree" --dest-dir "$work"

    # It copies in the libraries, and fails if anything needs more of a system than manylinux promises.
    auditwheel repair "$work"/*.whl --wheel-dir "$work/repaired" \
        --plat manylinux_2_28_x86_64 --only-plat --exclude 'libcublas*' --exclude 'libnccl*'
}

build >&2
wheel=$(basename "$work"/repaired/*.whl)
install -D -m 644 "$work/repaired/$wheel" "$out/$wheel"
echo "$out/$wheel"

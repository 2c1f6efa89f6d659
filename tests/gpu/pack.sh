#!/usr/bin/env bash
# Usage: pack.sh BUILD FOLDER   Packs a build for a GPU machine that has no gRPC and no network.
# Left to that machine: CUDA, glibc and libstdc++, which its CUDA libraries need in their own versions.
set -euo pipefail
tests=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$1 bundle=$2
programs=("$build"/bin/{troupe,test_kernels,bench_update})
engine=$build/lib/troupe/_engine.abi3.so

mkdir -p "$bundle"/{bin,lib/system}
cp "${programs[@]}" "$bundle/bin"
mkdir "$bundle/lib/troupe"
cp -r "$build"/lib/troupe/*/ "$engine" "$bundle/lib/troupe"
cp -r "$tests/../python" "$bundle"
ldd "${programs[@]}" "$engine" | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -vE '/lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so' | xargs cp -L -t "$bundle/lib/system"

cp -r "$tests/reference/cases" "$tests/reference/check.py" "$tests"/gpu/torch_{step,gpt,loop}.py "$tests/bench/torch_models.py" "$bundle"
cp "$tests/gpu/run.py" "$bundle/run"
echo "Packed $(du -sm "$bundle" | cut -f1) MiB. On the GPU machine, run $(basename "$bundle")/run"

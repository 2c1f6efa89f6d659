#!/usr/bin/env bash
# Usage: pack.sh BUILD FOLDER   Packs a build for a GPU machine that has no gRPC and no network.
# Left to that machine: CUDA, glibc and libstdc++, which its CUDA libraries need in their own versions.
set -euo pipefail
tests=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$1 bundle=$2
programs=("$build"/bin/{troupe,test_*,bench_update})
engine=$build/lib/troupe/_engine.abi3.so
most_mib=52 # so that it and the repository's own files stay under 64

mkdir -p "$bundle"/{bin,lib/system}
cp "${programs[@]}" "$bundle/bin"
mkdir "$bundle/lib/troupe"
cp -r "$build"/lib/troupe/*/ "$engine" "$bundle/lib/troupe"
# The symbols' names stay, for the stacks of a worker that is stuck.
find "$bundle"/{bin,lib/troupe} -type f ! -name '*.py*' -exec strip --strip-debug {} +
ldd "${programs[@]}" "$engine" | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -vE '/lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so' | xargs cp -L -t "$bundle/lib/system"

cp -r "$tests/../python" "$tests"/gpu/{bundle,programs} "$tests"/reference/{cases,check.py} "$bundle"
cp "$tests/bench/torch_models.py" "$bundle/programs"
cp "$tests/gpu/run.py" "$bundle/run"
find "$bundle" -name __pycache__ -prune -exec rm -r {} +
git -C "$tests" describe --always --dirty >"$bundle/commit" 2>/dev/null || echo unknown >"$bundle/commit"

mib=$(du -sm --apparent-size "$bundle" | cut -f1)
((mib <= most_mib)) || { echo "The bundle takes $mib MiB, and may take $most_mib" >&2 && exit 1; }
echo "Packed $mib MiB. On the GPU machine, run $(basename "$bundle")/run"

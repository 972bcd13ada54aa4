#!/usr/bin/env bash
# Records transpose-export into $1, on a GPU with Nsight Compute: the example is profiled, optimized and profiled again.
set -euo pipefail
out=$(realpath -m "$1")
work=$(realpath "$(mktemp -d)")
mkdir "$work/kernels"
cp "$(dirname "$0")/../../examples/transpose.cu" "$work/kernels"
cd "$work/kernels"
export KOPT_HOME="$work/home"
trap 'kopt daemon stop >/dev/null; rm -rf "$work"' EXIT

shape=(--shapes rows=8192,cols=8192)
kopt profile transpose.cu "${shape[@]}"
kopt optimize transpose.cu "${shape[@]}" --llm none --max-seconds 20 --apply
kopt profile transpose.cu "${shape[@]}"
rm -rf "$out"
kopt export --output "$out"
# The tests put their own workspace in place of this folder.
find "$out" -type f -exec sed -i "s|$work|/home/user|g" {} +

#!/bin/sh
# The main job on one example. It needs no key and changes no file.
set -eu
example=$(dirname "$0")/transpose.cu

step() {
    printf '\n$ kopt %s\n' "$*"
    kopt "$@"
}

step check "$example"
# Status 3 means that this machine lacks something, which kopt has just explained.
step profile "$example" || [ $? -eq 3 ]
step optimize "$example" --llm none

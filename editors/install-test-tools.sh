#!/bin/sh
# Installs what the editor tests drive: code-server (real VS Code) and Neovim into .tools/, and Chromium if it is missing.
set -eu
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"

if [ ! -x "$tools/editors/bin/code-server" ] || [ ! -x "$tools/editors/bin/nvim" ]; then
    conda="$(command -v micromamba || command -v mamba || command -v conda)" || {
        echo "The editor tests get VS Code and Neovim from conda-forge. Install micromamba, mamba or conda." >&2
        exit 1
    }
    rm -rf "$tools/editors"
    MAMBA_ROOT_PREFIX="$tools/mamba" "$conda" create --yes --quiet --prefix "$tools/editors" \
        --override-channels --channel conda-forge code-server=4.114 nvim=0.12
    rm -rf "$tools/mamba"
fi

if [ -z "${CHROMIUM:-}" ] && ! command -v chromium >/dev/null; then
    if [ "$(id -u)" -ne 0 ] || ! command -v apt-get >/dev/null; then
        echo "The VS Code tests need Chromium. Install it, or set CHROMIUM to a Chrome or Chromium program." >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
fi

# shellcheck shell=bash
# Paths and small functions that every script here shares. Source it; do not run it.
set -euo pipefail

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export FINETUNE_CACHE=${FINETUNE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/finetune-operator}
export PATH=$REPO/.venv/bin:$FINETUNE_CACHE/tools/bin:$FINETUNE_CACHE/debian/usr/bin:$PATH

say() { echo "==> $*" >&2; }

die() {
  echo "error: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

docker_answers() { have docker && timeout 10 docker info >/dev/null 2>&1; }

# await SECONDS COMMAND...: repeats the command until it succeeds, and shows its last output if it never does.
await() {
  local deadline=$((SECONDS + $1)) output
  shift
  until output=$("$@" 2>&1); do
    ((SECONDS < deadline)) || die "gave up waiting for '$*': $output"
    sleep 0.5
  done
}

# once STAMP KEY COMMAND...: runs the command unless it has already succeeded with this key.
once() {
  local stamp=$1 key=$2
  shift 2
  [[ -f $stamp && $(<"$stamp") == "$key" ]] && return
  "$@"
  echo "$key" >"$stamp"
}

digest() { cat "$@" | sha256sum | cut -c1-16; }

# pip_cpu_torch PIP_ARGUMENTS...: asks for the CPU build of the pinned torch, a tenth the size of PyPI's.
# It comes from pip's configured sources if they have it, and otherwise from PyTorch's index.
pip_cpu_torch() {
  local torch
  torch=$(grep '^torch==' "$REPO/constraints.txt")+cpu
  pip "$@" "$torch" 2>/dev/null || pip "$@" --extra-index-url https://download.pytorch.org/whl/cpu "$torch"
}

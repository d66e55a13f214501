#!/usr/bin/env bash
# Makes .venv, with the project installed for development at the pinned versions, or with --empty only pip.
source "$(dirname "$0")/common.sh"

install() {
  say "Installing the project into .venv"
  # A torch that is already there stays, so that a GPU build can be put in first.
  if [[ $(uname) == Linux ]] && ! pip show -qqq torch; then pip_cpu_torch install -qq --no-deps; fi
  pip install -qq --constraint "$REPO/constraints.txt" --editable "${REPO}[operator,trainer,trackers,dev]"
}

if [[ ! -x $REPO/.venv/bin/pip ]]; then
  "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "Python 3.11 or later is needed: name one with PYTHON=/path/to/python"
  "${PYTHON:-python3}" -m venv "$REPO/.venv"
fi
[[ ${1:-} == --empty ]] && exit
once "$REPO/.venv/installed.stamp" "$(digest "$REPO/pyproject.toml" "$REPO/constraints.txt")" install

#!/usr/bin/env bash
# Makes .venv, with the project installed for development at the pinned versions, or with --empty only pip.
source "$(dirname "$0")/common.sh"

install() {
  say "Installing the project into .venv"
  # A torch that is already there stays, so that a GPU build can be put in first.
  if [[ $(uname) == Linux ]] && ! pip show -qqq torch; then pip_cpu_torch install -qq --no-deps; fi
  pip install -qq --no-compile --constraint "$REPO/constraints.txt" --editable "${REPO}[operator,trainer,trackers,dev]"
  # pip would also compile every package's tests and each of transformers' models, which are a quarter of the code and of
  # which Python compiles the few that are imported. As for pip, a file that is not valid Python is no failure.
  python -m compileall -qq -j 0 -x '/tests/|/transformers/models/(?!auto/)[^/]+/' "$REPO"/.venv/lib/*/site-packages || true
}

# By default pyenv compiles Python without profile-guided optimisation, and the tests then take a quarter longer.
# Distributions do optimise theirs, so the system's Python is preferred if it is the same version and is complete.
default_python() {
  local version='import sys; print(sys.version_info[:2])'
  local optimised='import sys, sysconfig; sys.exit("--enable-optimizations" not in sysconfig.get_config_var("CONFIG_ARGS"))'
  local complete='import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
  if ! python3 -c "$optimised" && /usr/bin/python3 -c "$complete" 2>/dev/null &&
    [[ $(python3 -c "$version") == "$(/usr/bin/python3 -c "$version")" ]]; then
    echo /usr/bin/python3
  else
    echo python3
  fi
}

if [[ ! -x $REPO/.venv/bin/pip ]]; then
  PYTHON=${PYTHON:-$(default_python)}
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "Python 3.11 or later is needed: name one with PYTHON=/path/to/python"
  "$PYTHON" -m venv "$REPO/.venv"
fi
[[ ${1:-} == --empty ]] && exit
once "$REPO/.venv/installed.stamp" "$(digest "$REPO/pyproject.toml" "$REPO/constraints.txt")" install

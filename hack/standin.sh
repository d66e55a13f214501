#!/usr/bin/env bash
# Runs a command with the CUDA image's packages on a stand-in for the CUDA runtime: see docs/testing-cuda.md.
#   hack/standin.sh pytest -m gpu
#   STANDIN_GPUS=2 STANDIN_SM=80 hack/standin.sh python -m finetune_cli doctor
# STANDIN_VENV names a virtual environment that already has those packages and pytest. It is used as it is.
source "$(dirname "$0")/common.sh"

SOURCE=$REPO/hack/standin
IMAGE=$REPO/trainer_image
VENV=${STANDIN_VENV:-$FINETUNE_CACHE/standin/venv}

# The steps of Dockerfile.cuda with CUDA=13 and the target `quick`. PyPI's torch is the build for CUDA 13.
install() {
  local python=${STANDIN_PYTHON:-python3.12} pip=("$VENV/bin/pip" install -qq --no-cache-dir --only-binary :all:)
  "$python" -c '' || die "Python 3.12 is needed, as in the image: name one with STANDIN_PYTHON=/path/to/python"
  say "Installing the CUDA image's packages into $VENV, which takes 6 GB"
  "$python" -m venv --clear "$VENV"
  "${pip[@]}" "$(grep '^torch==' "$REPO/constraints.txt")"
  "${pip[@]}" --no-deps -r "$IMAGE/requirements.txt" -r "$IMAGE/requirements-linear-attention.txt"
  "${pip[@]}" -c "$IMAGE/requirements.txt" -r "$IMAGE/requirements-flash-attn-4.txt" "flash-attn-4[cu13]>=4.0.0b0"
  "${pip[@]}" -c "$REPO/constraints.txt" hypothesis pytest pytest-xdist
}

# The headers come with the wheels of torch and Triton, so no CUDA toolkit is needed.
build() {
  local packages
  packages=$("$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  cc -O1 -Wall -Werror -shared -fPIC -pthread -Wl,-soname,libcuda.so.1 -o "$BUILD/libcuda.so.1" \
    -isystem "$packages/nvidia/cu13/include" -isystem "$packages/triton/backends/nvidia/include" "$SOURCE"/runtime/*.c -ldl
  ln -sf libcuda.so.1 "$BUILD/libnvidia-ml.so.1"
}

(($#)) || die "usage: hack/standin.sh COMMAND..."
[[ $(uname) == Linux ]] || die "the stand-in needs Linux, as the CUDA build of torch does"
BUILD=$FINETUNE_CACHE/standin/$(digest "$SOURCE"/runtime/*)
mkdir -p "$BUILD"
if [[ -z ${STANDIN_VENV:-} ]]; then
  once "$VENV/installed.stamp" "$(digest "$IMAGE"/requirements*.txt "$REPO/constraints.txt")" install
fi
once "$BUILD/built.stamp" built build

export STANDIN_SM=${STANDIN_SM:-90} STANDIN_GPUS=${STANDIN_GPUS:-1}
export PATH=$VENV/bin:$PATH
export PYTHONPATH=$SOURCE:$REPO/crds:$REPO/operator:$REPO/trainer_image:$REPO/cli
# Inductor folds constants and tunes kernels by running them, which gives nonsense here. So nothing that is compiled on
# the stand-in may reach the caches that a real card uses.
export TRITON_CACHE_DIR=$BUILD/triton TORCHINDUCTOR_CACHE_DIR=$BUILD/inductor
export FLASH_ATTENTION_CUTE_DSL_CACHE_DIR=$BUILD/flash-attn-4
# flash-attn 4's compiler would ask for the architecture through a CUDA runtime of its own, which is not replaced.
export CUTE_DSL_ARCH=sm_${STANDIN_SM}a
LD_PRELOAD=$BUILD/libcuda.so.1 LD_LIBRARY_PATH=$BUILD exec "$@"

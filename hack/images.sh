#!/usr/bin/env bash
# Builds one image for the test cluster and prints its name. The tag is a hash of its content.
#   images.sh docker|buildah operator|trainer-cpu [SOURCE]   from this checkout, or from the source tree SOURCE
#   images.sh buildah pause
#   images.sh docker|buildah tag IMAGE NAME
#   images.sh buildah push IMAGE       into the cluster's own registry
# The buildah route needs no registry: it makes its base from Debian's packages and installs
# wheels that the host's pip has fetched.
source "$(dirname "$0")/common.sh"

REGISTRY=localhost:5000
BASE_PACKAGES=python3-venv,ca-certificates,libstdc++6
BASE=localhost/finetune-base:bookworm-$(digest <<<"$BASE_PACKAGES")
PYTHON=3.11 # the base's

buildah() { command buildah --root "$FINETUNE_CACHE/images" --runroot "$FINETUNE_CACHE/images-run" --storage-driver overlay "$@"; }

build_base() {
  local archive=$FINETUNE_CACHE/base.tar container
  say "Making the base image"
  mmdebstrap --quiet --variant=essential --include="$BASE_PACKAGES" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$archive"
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$archive" /
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "$container" "$BASE" >/dev/null
  rm "$archive"
}

fetch_wheels() {
  local platforms=(--platform manylinux2014_x86_64) glibc
  for glibc in {17..36}; do platforms+=(--platform "manylinux_2_${glibc}_x86_64"); done
  local download=(download -qq --dest "$FINETUNE_CACHE/wheels" --no-deps --only-binary :all:
    --python-version "$PYTHON" "${platforms[@]}")
  say "Fetching the wheels of $1"
  pip "${download[@]}" --requirement "$source_tree/$1"
  if [[ $1 == trainer_image/* ]]; then REPO=$source_tree pip_cpu_torch "${download[@]}"; fi
}

build_with_buildah() {
  local dockerfile=$1 requirements=${1%/*}/requirements.txt pins
  buildah inspect --type image "$BASE" >/dev/null 2>&1 || build_base
  mkdir -p "$FINETUNE_CACHE/wheels"
  pins=$(digest "$source_tree/$requirements" <(grep ^torch== "$source_tree/constraints.txt"))
  once "$FINETUNE_CACHE/wheels/$pins.stamp" "$pins" fetch_wheels "$requirements"
  buildah build --quiet --layers --isolation chroot --pull-never --iidfile "$id_file" \
    --volume "$FINETUNE_CACHE/wheels:/wheels:ro" --build-arg "BASE=$BASE" \
    --build-arg "PIP_SOURCES=--no-index --find-links /wheels" --file "$source_tree/$dockerfile" "$source_tree"
}

build_with_docker() { docker build --iidfile "$id_file" --file "$source_tree/$1" "$source_tree"; }

build() {
  say "Building the $1 image"
  case $1 in
    operator) "build_with_$builder" operator/Dockerfile ;;
    trainer-cpu) "build_with_$builder" trainer_image/Dockerfile.cpu ;;
    pause)
      buildah build --quiet --layers --iidfile "$id_file" --file "$REPO/hack/cluster/pause.Dockerfile" \
        "$FINETUNE_CACHE/debian/usr/bin"
      ;;
    *) die "no such image: $1" ;;
  esac
}

builder=${1:?usage: images.sh docker|buildah IMAGE}
case $2 in
  push) buildah push --quiet --tls-verify=false --compression-format gzip --compression-level 1 "$3" ;;
  tag) "$builder" tag "$3" "$4" ;;
  *)
    source_tree=${3:-$REPO}
    id_file=$(mktemp)
    trap 'rm -f "$id_file"' EXIT
    build "$2" >&2
    id=$(cut -d: -f2 "$id_file")
    "$builder" tag "$id" "$REGISTRY/finetune-$2:${id:0:12}"
    echo "$REGISTRY/finetune-$2:${id:0:12}"
    ;;
esac

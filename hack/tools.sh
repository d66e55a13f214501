#!/usr/bin/env bash
# Installs programs into the cache folder.
#   tools.sh clients      kubectl, helm, the linters, skopeo and an S3 server from conda-forge, and Debian's registry
#   tools.sh kind         also kind
#   tools.sh namespaces   also Kubernetes itself, a container runtime and buildah (root, Debian or Ubuntu)
source "$(dirname "$0")/common.sh"

KUBERNETES=1.34.3
CLIENTS=("kubernetes-client=$KUBERNETES" kubernetes-helm=4.2 actionlint=1.7 shellcheck=0.11 seaweedfs=4.18 skopeo=1.22)
SERVERS=("kubernetes-server=$KUBERNETES" "kubernetes-node=$KUBERNETES" etcd=3.4 coredns=1.8 cni-plugins=1.3 runc=1.4)
KIND=kubernetes-kind=0.31
UNPACKED=(containerd busybox-static)
declare -A INSTALLED=([buildah]=buildah [mmdebstrap]=mmdebstrap [ip]=iproute2 [openssl]=openssl [pgrep]=procps [unpigz]=pigz)

conda_install() {
  local installer action=create
  installer=$(type -P micromamba mamba conda | head -n 1) || true
  [[ -n $installer ]] || die "micromamba, mamba or conda is needed to install $*: see https://mamba.readthedocs.io"
  [[ -d $FINETUNE_CACHE/tools/conda-meta ]] && action=install
  say "Installing $*"
  "$installer" $action --quiet --yes --prefix "$FINETUNE_CACHE/tools" --override-channels --channel conda-forge "$@" >&2
}

apt_install() {
  have apt-get || die "apt-get is needed to install $*"
  say "Installing $*"
  apt-get update -qq >&2 || say "Some package lists are out of date; trying with those at hand"
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

# Installed properly, these would start services on the host and could displace Docker's own containerd.
unpack_debian() {
  local downloads package
  ((EUID != 0)) || apt_install debian-archive-keyring
  downloads=$(mktemp -d)
  chmod a+rwx "$downloads"
  (cd "$downloads" && apt-get download -qq "$@")
  for package in "$downloads"/*.deb; do dpkg-deb --extract "$package" "$FINETUNE_CACHE/debian"; done
  rm -r "$downloads"
}

clients() {
  once "$FINETUNE_CACHE/clients.stamp" "${CLIENTS[*]}" conda_install "${CLIENTS[@]}"
  # conda-forge has no registry, so on other systems the tests that need one are skipped.
  if have apt-get && ! have docker-registry; then unpack_debian docker-registry; fi
}

kind() {
  clients
  once "$FINETUNE_CACHE/kind.stamp" "$KIND" conda_install "$KIND"
}

namespaces() {
  clients
  once "$FINETUNE_CACHE/servers.stamp" "${SERVERS[*]}" conda_install "${SERVERS[@]}"
  once "$FINETUNE_CACHE/debian.stamp" "${UNPACKED[*]}" unpack_debian "${UNPACKED[@]}"
  # Releases differ in where they put it.
  [[ -e $FINETUNE_CACHE/debian/usr/bin/busybox ]] || cp "$FINETUNE_CACHE/debian"/{bin,usr/bin}/busybox
  local program missing=()
  for program in "${!INSTALLED[@]}"; do have "$program" || missing+=("${INSTALLED[$program]}"); done
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

mkdir -p "$FINETUNE_CACHE"
case ${1:-} in
  clients | kind | namespaces) "$1" ;;
  *) die "usage: hack/tools.sh clients|kind|namespaces" ;;
esac

# shellcheck shell=bash
# The cluster driver for machines with a Docker engine.

# shellcheck disable=SC2034  # read by cluster.sh
BUILDER=docker
NAME=finetune-$FINETUNE_CLUSTER
API_MANIFEST=/etc/kubernetes/manifests/kube-apiserver.yaml

driver_check() { "$REPO/hack/tools.sh" kind; }

driver_running() { kind get clusters 2>/dev/null | grep -qxF "$NAME"; }

driver_exec() { "$@"; }

driver_up() {
  if [[ ${1:-} == --api-only ]]; then
    kind create cluster --name "$NAME" --kubeconfig "$KUBECONFIG" --config "$REPO/hack/cluster/kind-api-only.yaml"
  else
    sed "s|VOLUMES|$STATE/volumes|g" "$REPO/hack/cluster/kind.yaml" |
      kind create cluster --name "$NAME" --kubeconfig "$KUBECONFIG" --config -
    kubectl wait --for=condition=Ready nodes --all --timeout=300s
  fi
}

driver_down() {
  # Pods leave files that only root can remove, so a node removes them. A fault test may have stopped or paused it.
  local worker=$NAME-worker status node
  if status=$(docker inspect --format '{{.State.Status}}' "$worker" 2>/dev/null); then
    case $status in
      paused) docker unpause "$worker" >/dev/null ;;
      exited) docker start "$worker" >/dev/null ;;
    esac
    # A pod that still runs would write new files, so the nodes' containers are stopped first.
    for node in $(docker ps --quiet --filter "label=io.x-k8s.kind.cluster=$NAME" --filter status=running); do
      docker exec "$node" sh -c 'systemctl stop kubelet; crictl ps --quiet | xargs -r crictl stop --timeout 0' >/dev/null ||
        say "Could not stop the pods of node $node"
    done
    docker exec "$worker" find "$STATE/volumes" -mindepth 1 -delete || say "Could not empty $STATE/volumes"
  fi
  kind delete cluster --name "$NAME" --kubeconfig "$KUBECONFIG"
}

# Loading has already unpacked the image on every node.
driver_unpack() { :; }

driver_load() { kind load docker-image --name "$NAME" "$@"; }

driver_on_node() { docker exec "$@"; }

driver_kill_node() { docker kill "$1"; }

driver_start_node() { docker start "$1"; }

driver_freeze_node() { docker pause "$1"; }

driver_thaw_node() { docker unpause "$1"; }

api_silent() { ! kubectl get --raw /livez --request-timeout 2s; }

driver_kill_api() {
  docker exec "$NAME-control-plane" mv "$API_MANIFEST" /root/
  await 120 api_silent
}

driver_start_api() {
  docker exec "$NAME-control-plane" mv "/root/${API_MANIFEST##*/}" "$API_MANIFEST"
  await 180 kubectl get --raw /readyz
}

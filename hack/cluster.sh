#!/usr/bin/env bash
# A throwaway two-node Kubernetes cluster: kind where a Docker engine answers, otherwise upstream
# Kubernetes in Linux namespaces. It never reads or writes your own kubeconfig.
#
#   up [--api-only]              start it; --api-only leaves out the nodes
#   build                        build the operator and CPU trainer images
#   load                         build them and load them into the nodes
#   load-release                 the same for the last release, for the upgrade test
#   exec COMMAND...              run a command against it
#   down                         remove it, with its volumes
#   run [--api-only] COMMAND...  all of the above, under a name of its own
#   kill-node|start-node NAME    kill a node with all its pods; boot it again
#   freeze-node|thaw-node NAME   stop every process of a node, pods too; continue them
#   signal NODE CONTAINER SIGNAL send a signal to every process of a container, named by its id
#   kill-api|start-api           kill the API server; start it again
#   check                        succeed if a cluster can start here, or say why not
#
# FINETUNE_CLUSTER names the cluster (default: dev).
source "$(dirname "$0")/common.sh"

verb=${1:-help}
shift || true
[[ $verb == run ]] && FINETUNE_CLUSTER=run-$$
export FINETUNE_CLUSTER=${FINETUNE_CLUSTER:-dev}
[[ $FINETUNE_CLUSTER =~ ^[a-z0-9][a-z0-9-]{0,29}$ ]] || die "FINETUNE_CLUSTER takes up to 30 lower-case letters, digits and dashes"
export STATE=$FINETUNE_CACHE/clusters/$FINETUNE_CLUSTER
export KUBECONFIG=$STATE/kubeconfig KUBECACHEDIR=$STATE/kubectl-cache

if [[ -f $STATE/driver ]]; then
  driver=$(<"$STATE/driver")
elif docker_answers; then
  driver=kind
else
  driver=namespaces
fi
# shellcheck source=hack/cluster/namespaces.sh
source "$REPO/hack/cluster/$driver.sh"

up() {
  if driver_running; then
    say "Cluster $FINETUNE_CLUSTER is already up"
    return
  fi
  driver_check
  down
  mkdir -p "$STATE/volumes"
  echo "$driver" >"$STATE/driver"
  say "Starting cluster $FINETUNE_CLUSTER ($driver); its files are in $STATE"
  driver_up "$@"
  await 120 driver_exec kubectl get serviceaccount default
}

down() {
  [[ -d $STATE ]] || return 0
  driver_down
  rm -rf --one-file-system "$STATE"
}

execute() {
  export FINETUNE_E2E_KUBECONFIG=$KUBECONFIG FINETUNE_E2E_VOLUMES=$STATE/volumes
  export FINETUNE_E2E_CONTROL=$REPO/hack/cluster.sh AWS_EC2_METADATA_DISABLED=true
  local file
  for file in "$STATE"/{images,release}.env; do
    [[ -f $file ]] || continue
    set -a
    # shellcheck source=/dev/null
    source "$file"
    set +a
  done
  driver_exec "$@"
}

build() {
  local image
  for image in operator trainer-cpu; do "$REPO/hack/images.sh" "$BUILDER" "$image"; done
}

load() {
  local operator trainer
  operator=$("$REPO/hack/images.sh" "$BUILDER" operator)
  trainer=$("$REPO/hack/images.sh" "$BUILDER" trainer-cpu)
  # The same CPU image stands in for each vendor's, under a name of its own.
  "$REPO/hack/images.sh" "$BUILDER" tag "$trainer" "$trainer-nvidia"
  "$REPO/hack/images.sh" "$BUILDER" tag "$trainer" "$trainer-amd"
  driver_load "$operator" "$trainer"{,-nvidia,-amd}
  printf 'FINETUNE_E2E_OPERATOR_IMAGE=%s\nFINETUNE_E2E_TRAINER_IMAGE=%s\n' "$operator" "$trainer" >"$STATE/images.env"
}

load_release() {
  local operator trainer
  # Without the git history there is no release to build. The upgrade test then says so, and the others still run.
  "$REPO/hack/release.sh" "$STATE/release" || return 0
  operator=$("$REPO/hack/images.sh" "$BUILDER" operator "$STATE/release")
  trainer=$("$REPO/hack/images.sh" "$BUILDER" trainer-cpu "$STATE/release")
  driver_load "$operator" "$trainer"
  printf 'FINETUNE_E2E_RELEASED_%s\n' "OPERATOR_IMAGE=$operator" "TRAINER_IMAGE=$trainer" \
    "CHART='$STATE/release/charts/finetune-operator'" >"$STATE/release.env"
}

# Pods run as another user, so the signal is sent from inside the cluster, where this script is root.
signal() {
  # shellcheck disable=SC2016  # expanded by the inner shell
  driver_on_node "$1" bash -c '
    pids=$(grep -lsF "$0" /proc/[0-9]*/cgroup | cut -d/ -f3)
    [[ -z $pids ]] || kill -s "$1" $pids' "${2:?name a container}" "${3:?name a signal}"
}

run() {
  trap down EXIT
  if [[ ${1:-} == --api-only ]]; then
    up "$1"
    shift
  else
    up
    load
    load_release
    driver_unpack "$(sed -n 's/^FINETUNE_E2E_TRAINER_IMAGE=//p' "$STATE/images.env")"
  fi
  execute "$@"
}

require_running() { driver_running || die "cluster $FINETUNE_CLUSTER is not up: run hack/cluster.sh up"; }

case $verb in
  up | down | run | build) "$verb" "$@" ;;
  check) driver_check ;;
  exec) require_running; execute "$@" ;;
  load | load-release | signal) require_running; "${verb/-/_}" "$@" ;;
  kill-node | start-node | freeze-node | thaw-node | kill-api | start-api) require_running; "driver_${verb/-/_}" "$@" ;;
  *) sed -n '2,/^source/s/^# \?//p' "$0"; [[ $verb == help ]] ;;
esac

#!/usr/bin/env bash
# A throwaway two-node Kubernetes cluster: kind where a Docker engine answers, otherwise upstream
# Kubernetes in Linux namespaces. It never reads or writes your own kubeconfig.
#
#   up [--api-only]              start it; --api-only leaves out the nodes
#   load                         build the operator and CPU trainer images and hand them to the nodes
#   exec COMMAND...              run a command against it
#   down                         remove it, with its volumes
#   run [--api-only] COMMAND...  all of the above, under a name of its own
#   kill-node|start-node NAME    cut a node's power; switch it on again
#   freeze-node|thaw-node NAME   stop every process of a node, pods too; let them go on
#   kill-api|start-api           take the API server away; bring it back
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
  if [[ -f $STATE/images.env ]]; then
    set -a
    # shellcheck source=/dev/null
    source "$STATE/images.env"
    set +a
  fi
  driver_exec "$@"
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

run() {
  trap down EXIT
  if [[ ${1:-} == --api-only ]]; then
    up "$1"
    shift
  else
    up
    load
  fi
  execute "$@"
}

require_running() { driver_running || die "cluster $FINETUNE_CLUSTER is not up: run hack/cluster.sh up"; }

case $verb in
  up | down | run) "$verb" "$@" ;;
  check) driver_check ;;
  exec) require_running; execute "$@" ;;
  load) require_running; load ;;
  kill-node | start-node | freeze-node | thaw-node | kill-api | start-api) require_running; "driver_${verb/-/_}" "$@" ;;
  *) sed -n '2,/^source/s/^# \?//p' "$0"; [[ $verb == help ]] ;;
esac

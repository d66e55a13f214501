#!/usr/bin/env bash
# Runs examples/demo on a throwaway cluster, or without one where none can start, and compares the model's answers.
#
#   demo.sh          run the demo and remove its cluster
#   demo.sh --keep   run the demo and keep its cluster, for docs/tutorial.md
#   demo.sh shell    open a shell in which kubectl reaches the kept cluster
#   demo.sh down     remove the kept cluster, with the files on its claims
source "$(dirname "$0")/common.sh"

MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
JOB=$REPO/examples/demo/job.yaml
WORK=$REPO/build/demo
CLUSTER=$REPO/hack/cluster.sh
STEPS=6
export FINETUNE_CLUSTER=demo

announce() {
  cat >&2 <<END
This demo starts a two-node Kubernetes cluster on this machine, installs the operator and fine-tunes a small model.
On two cores the first run takes about 7 minutes, most of them for installing packages and building images.
It needs about 8 GB of disk and 9 GB of memory, and does not touch your kubeconfig. It installs:
  - Python packages into $REPO/.venv
  - kubectl, helm, Kubernetes and other tools into $FINETUNE_CACHE
END
  if docker_answers; then
    echo "  - kind's node image and the project's two images into Docker" >&2
  elif ((EUID == 0)); then
    cat >&2 <<END
  - the project's two images into the same folder
  - with apt-get, into the host's system, whichever of these it lacks:
    buildah, debian-archive-keyring, iproute2, mmdebstrap, openssl, pigz, procps
END
  else
    echo "Without Docker or root no cluster can start, so the job will run in local processes instead." >&2
  fi
  [[ ! -d $FINETUNE_CACHE/clusters/demo ]] || echo "It also deletes the cluster of an earlier demo, with its files." >&2
  if [[ -t 0 ]]; then
    echo "Starting in 10 seconds. Press Enter to start now, or Ctrl-C to cancel." >&2
    read -r -t 10 || true
  fi
}

elapsed() { printf '%d:%02d' $((SECONDS / 60)) $((SECONDS % 60)); }

# step NUMBER TITLE: names the step that begins, and repeats that every 30 seconds, since some steps print nothing.
step() {
  stop_reminder
  say "[$1/$STEPS, $(elapsed)] $2"
  (
    for ((waited = 1; ; waited++)); do
      sleep 1
      ((waited % 30)) || echo "    $(elapsed) Still at step $1: $2" >&2
    done
  ) &
  reminder=$!
  disown "$reminder"
}

# A subshell that gets SIGTERM just after it was forked still runs this script's EXIT trap, so it gets SIGKILL.
stop_reminder() {
  [[ -z ${reminder:-} ]] || kill -KILL "$reminder" 2>/dev/null || true
  reminder=
}

show() {
  echo "\$ ${*//$REPO\//}" >&2
  "$@"
}

# The namespace cluster has no route out, so the model goes onto the claim beforehand.
fetch_inputs() {
  rm -rf "$WORK/output"
  hf download --quiet "$MODEL" config.json generation_config.json model.safetensors tokenizer.json \
    tokenizer_config.json --local-dir "$WORK/model" >/dev/null
  cp "$REPO/examples/demo/support.jsonl" "$WORK"
}

# The cluster has no volume provisioner, so each claim is bound to a folder that all nodes share.
create_claim() {
  local folder=$FINETUNE_E2E_VOLUMES/$1
  mkdir -p "$folder"
  chmod -R a+rwX "$folder"
  kubectl apply -f - <<END
apiVersion: v1
kind: PersistentVolume
metadata: {name: $1}
spec: {accessModes: [ReadWriteMany], capacity: {storage: 2Gi}, hostPath: {path: "$folder"}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: $1}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 2Gi}}, storageClassName: "", volumeName: $1}
END
}

train_in_cluster() {
  show helm install finetune-operator "$REPO/charts/finetune-operator" --namespace finetune-system --create-namespace \
    --wait --hide-notes --set "images.operator=$FINETUNE_E2E_OPERATOR_IMAGE,images.cpu=$FINETUNE_E2E_TRAINER_IMAGE"
  cp -R "$WORK" "$FINETUNE_E2E_VOLUMES/demo"
  create_claim demo
  create_claim work # The tutorial uses this one.
  show kubectl apply -f "$JOB"
  show kubectl finetune watch support-bot
  show kubectl get ftj
  cp -R "$FINETUNE_E2E_VOLUMES/demo/output" "$WORK"
}

finish() {
  stop_reminder
  if [[ $keep && -d $FINETUNE_CACHE/clusters/demo ]]; then
    say "The cluster is still running. Use it with 'hack/demo.sh shell', and remove it with 'hack/demo.sh down'"
  else
    "$CLUSTER" down
  fi
}

demo() {
  announce
  trap finish EXIT
  step 1 "Installing Python packages"
  "$REPO/hack/venv.sh"
  step 2 "Downloading $MODEL (270 MB)"
  fetch_inputs
  step 3 "Installing tools and starting the cluster"
  if "$CLUSTER" down && "$CLUSTER" up; then
    step 4 "Building the operator and trainer images, and loading them into the nodes"
    "$CLUSTER" load
    step 5 "Installing the chart and running the job"
    stop_reminder # `watch` draws its own progress bar.
    "$CLUSTER" exec "$REPO/hack/demo.sh" --in-cluster
  else
    say "No cluster can start here, for the reason above, so no images are built"
    "$CLUSTER" down
    step 5 "Running the same manifest without a cluster"
    show finetune run -f "$JOB" --mount "demo=$WORK"
  fi
  step 6 "Asking the model a question, before and after fine-tuning"
  python "$REPO/hack/compare_answers.py" "$WORK/model" "$WORK/output/model" "My brakes squeak. What should I do?"
  say "Done after $(elapsed). The adapter is in build/demo/output/model, and the report is build/demo/output/report.html"
}

case ${1:-} in
  "" | --keep)
    keep=${1:-}
    demo
    ;;
  --in-cluster) train_in_cluster ;;
  shell)
    [[ -d $FINETUNE_CACHE/clusters/demo ]] || die "there is no demo cluster: run 'make demo KEEP=1'"
    say "In this shell, kubectl and finetune use the demo cluster. Leave it with 'exit'"
    exec "$CLUSTER" exec bash
    ;;
  down) "$CLUSTER" down ;;
  *) die "usage: hack/demo.sh [--keep|shell|down]" ;;
esac

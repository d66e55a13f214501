#!/usr/bin/env bash
# Runs examples/demo on a throwaway cluster, or without one where none can start, and compares the model's answers.
source "$(dirname "$0")/common.sh"

MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
JOB=$REPO/examples/demo/job.yaml
WORK=$REPO/build/demo
CLUSTER=$REPO/hack/cluster.sh
export FINETUNE_CLUSTER=demo

# The namespace cluster has no route out, so the model goes onto the claim beforehand.
fetch_inputs() {
  say "Fetching $MODEL"
  rm -rf "$WORK/output"
  hf download --quiet "$MODEL" config.json generation_config.json model.safetensors tokenizer.json \
    tokenizer_config.json --local-dir "$WORK/model" >/dev/null
  cp "$REPO/examples/demo/support.jsonl" "$WORK"
}

create_claim() {
  cp -R "$WORK" "$1"
  chmod -R a+rwX "$1"
  kubectl apply -f - <<END
apiVersion: v1
kind: PersistentVolume
metadata: {name: demo}
spec: {accessModes: [ReadWriteMany], capacity: {storage: 2Gi}, hostPath: {path: "$1"}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: demo}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 2Gi}}, storageClassName: "", volumeName: demo}
END
}

train_in_cluster() {
  local volume=$FINETUNE_E2E_VOLUMES/demo
  say "helm install"
  helm install finetune-operator "$REPO/charts/finetune-operator" --namespace finetune-system --create-namespace --wait \
    --set "images.operator=$FINETUNE_E2E_OPERATOR_IMAGE,images.cpu=$FINETUNE_E2E_TRAINER_IMAGE"
  create_claim "$volume"
  say "kubectl apply -f examples/demo/job.yaml"
  kubectl apply -f "$JOB"
  kubectl finetune watch support-bot
  kubectl get ftj
  cp -R "$volume/output" "$WORK"
}

if [[ ${1:-} == --in-cluster ]]; then
  train_in_cluster
  exit
fi

fetch_inputs
trap '"$CLUSTER" down' EXIT
if "$CLUSTER" down && "$CLUSTER" up; then
  "$CLUSTER" load
  "$CLUSTER" exec "$REPO/hack/demo.sh" --in-cluster
else
  say "No cluster can start here, for the reason above. Running the same manifest with 'finetune run'"
  finetune run -f "$JOB" --mount "demo=$WORK"
fi
python "$REPO/hack/compare_answers.py" "$WORK/model" "$WORK/output/model" "My brakes squeak. What should I do?"
say "The adapter is in build/demo/output/model, and the report is build/demo/output/report.html"

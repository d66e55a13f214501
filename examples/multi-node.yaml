# All weights of a gated 70B model, on four nodes. Both claims must be ReadWriteMany.
#   kubectl create secret generic huggingface --from-literal=HF_TOKEN=...
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: multi-node
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-70B-Instruct
  dataset:
    uri: pvc://data/chats/*.jsonl
    evalUri: pvc://data/held-out.jsonl
  output:
    uri: pvc://models/llama-70b
  training: {batchSize: 256, learningRate: 0.00001}
  resources:
    gpus: 32
    nodes: 4
    gpuModels: [H200, H100, MI300X]  # in order of preference
  checkpoint: {everyMinutes: 20, keep: 2}
  pod:
    envFrom:
      - secretRef: {name: huggingface}

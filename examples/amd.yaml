# lora.yaml, held to AMD GPUs. The ROCm image, amd.com/gpu and the tolerations follow from the vendor.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: amd
spec:
  model:
    uri: hf://Qwen/Qwen3-8B
  dataset:
    uri: pvc://data/support.jsonl
  output:
    uri: pvc://models/support-amd
  lora: {rank: 16, alpha: 32}
  resources: {vendor: amd}

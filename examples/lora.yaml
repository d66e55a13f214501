# LoRA on chats. The operator picks the GPU, how many, the image and the attention kernel.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: lora
spec:
  model:
    uri: hf://Qwen/Qwen3-8B
  dataset:
    uri: pvc://data/support.jsonl
    evalFraction: 0.02
  output:
    uri: pvc://models/support-lora
    merged: true  # also write the base model with the adapter folded in
  lora: {rank: 16, alpha: 32}
  training: {epochs: 2}

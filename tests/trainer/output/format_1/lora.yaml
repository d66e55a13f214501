apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: lora
spec:
  checkpoint:
    everySteps: 2
  dataset:
    uri: rows.jsonl
  lora:
    rank: 2
  model:
    uri: base
  output:
    uri: lora-output
  training:
    batchSize: 2
    learningRate: 0.03

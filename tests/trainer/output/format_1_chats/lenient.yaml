apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: lenient
spec:
  checkpoint:
    everySteps: 2
  dataset:
    evalFraction: 0.2
    uri: rows.jsonl
  lora:
    rank: 2
  model:
    uri: base
  output:
    uri: lenient-output
  training:
    batchSize: 2
    learningRate: 0.03

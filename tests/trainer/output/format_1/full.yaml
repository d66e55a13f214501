apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: full
spec:
  checkpoint:
    everySteps: 2
  dataset:
    uri: rows.jsonl
  model:
    uri: base
  output:
    uri: full-output
  training:
    batchSize: 2
    learningRate: 0.03

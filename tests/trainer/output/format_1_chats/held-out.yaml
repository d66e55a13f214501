apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: held-out
spec:
  checkpoint:
    everySteps: 2
    keep: 1
  dataset:
    uri: data
  lora:
    rank: 2
  model:
    uri: base
  output:
    uri: held-out-output
  training:
    batchSize: 2
    learningRate: 0.03

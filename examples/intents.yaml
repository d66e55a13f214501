# The job that docs/experiments.md sweeps. As written, it runs on the cluster of `make demo KEEP=1`.
# On another cluster, create the claim `work`, name a model such as hf://Qwen/Qwen3-0.6B, and remove `resources`.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: intents
spec:
  model:
    uri: pvc://demo/model
  dataset:
    uri: pvc://work/tickets.csv
    columns: {prompt: text, completion: category}
    evalFraction: 0.2
  lora: {rank: 16}
  training:
    epochs: 4
    batchSize: 16
  output:
    uri: pvc://work/intents
    select: best
  resources: {gpus: 0}

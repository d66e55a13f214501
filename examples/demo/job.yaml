# What `make demo` runs. The claim holds HuggingFaceTB/SmolLM2-135M-Instruct and support.jsonl,
# a set of model-written questions and answers for a bicycle shop that does not exist.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: support-bot
spec:
  model:
    uri: pvc://demo/model
  dataset:
    uri: pvc://demo/support.jsonl
    evalFraction: 0.1
  output:
    uri: pvc://demo/output
  lora: {rank: 16, alpha: 32}
  training: {epochs: 3, batchSize: 4, learningRate: 0.001, maxLength: 256}
  resources: {gpus: 0}

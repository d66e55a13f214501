# Documents of up to 64k tokens, packed, with each one shared among four GPUs.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: long-context
spec:
  model:
    uri: hf://Qwen/Qwen3-4B-Instruct-2507
  dataset:
    uri: pvc://data/books.jsonl
    columns: {text: body}  # longer texts are split into windows
  output:
    uri: pvc://models/long-context
  training:
    maxLength: 65536
    tokensPerStep: 524288
  resources: {gpus: 8}
  runtime:
    contextParallel: 4  # left out, it is chosen to fit the longest example

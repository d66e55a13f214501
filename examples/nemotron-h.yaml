# A hybrid of Mamba and attention layers. No state crosses from one packed document to the next.
# Leave trustRemoteCode off: the class in transformers packs, and the model's own code cannot.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: nemotron-h
spec:
  model:
    uri: hf://nvidia/Nemotron-H-8B-Base-8K
  dataset:
    uri: pvc://data/articles.jsonl
    columns: {text: text}
  output:
    uri: pvc://models/nemotron-h
  training: {maxLength: 8192, tokensPerStep: 262144}

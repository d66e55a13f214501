# A classifier with a head of its own, which cannot invent a label: finetune run -f examples/classifier.yaml
# The rows and labels of tickets.csv are model-written, for a bicycle shop that does not exist.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: classifier
spec:
  model:
    uri: hf://sentence-transformers/all-MiniLM-L6-v2
  dataset:
    uri: tickets.csv
    columns: {text: text, label: category}
    evalFraction: 0.2
  output:
    uri: out-classifier
  training: {objective: classification, epochs: 8, batchSize: 8, learningRate: 0.0002}
  resources: {gpus: 0}

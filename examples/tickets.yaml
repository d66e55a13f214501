# A classifier of support tickets that trains on a laptop's CPU: finetune run -f examples/tickets.yaml
# The rows and labels of tickets.csv and new-tickets.csv are model-written, for a bicycle shop that does not exist.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: tickets
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    uri: tickets.csv
    columns: {prompt: text, completion: category}
    system: "Classify the ticket as billing, delivery, repair or returns."
    evalFraction: 0.2
  output:
    uri: out
  lora: {rank: 16}
  training: {epochs: 3, batchSize: 8, learningRate: 0.001}
  graders: [{builtin: exact-match}]
  generation: {maxNewTokens: 8}
  resources: {gpus: 0}

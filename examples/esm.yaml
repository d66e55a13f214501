# A protein language model, trained to fill in hidden residues. Each row is {"sequence": "MKTAYIAK..."}.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: esm
spec:
  model:
    uri: hf://facebook/esm2_t6_8M_UR50D
  dataset:
    uri: pvc://data/proteins.jsonl
    columns: {text: sequence}
    evalFraction: 0.05
  output:
    uri: pvc://models/esm
  training: {objective: masked-lm, epochs: 3, batchSize: 64, maxLength: 1024, learningRate: 0.0001}

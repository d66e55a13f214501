# Your own tickets twice, beside a sample of general data that keeps the model from forgetting, with two new tokens.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata: {name: mix}
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    specialTokens: ["<intent>", "</intent>"]
  dataset:
    evalFraction: 0.05
    mix:
      - uri: pvc://data/tickets.xlsx
        columns: {prompt: ticket, completion: reply}
        system: You answer for a bakery.
        repeat: 2
      - {uri: "hf://datasets/openai/gsm8k", subset: main, split: train, maxRows: 1000}
  lora: {rank: 16}
  output: {uri: "pvc://models/mix", merged: true}

# A small model learns to imitate a larger one of the same family, on the answers that it writes itself.
# It needs a claim named models.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: small-solver
spec:
  model:
    uri: hf://Qwen/Qwen2.5-0.5B-Instruct
  teacher:
    uri: hf://Qwen/Qwen2.5-7B-Instruct
  dataset:
    uri: hf://openai/gsm8k   # OpenAI's GSM8K, under the MIT licence
    subset: main
    evalFraction: 0.03
  training:
    objective: distillation
    distillation: {onPolicy: true}   # leave this out to train on the rows' own answers
  generation: {maxNewTokens: 512}
  graders: [{builtin: number}]   # these only judge the held-out answers
  output:
    uri: pvc://models/small-solver

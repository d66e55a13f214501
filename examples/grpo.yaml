# Reinforcement learning on GSM8K's word problems (OpenAI, MIT licence). It needs a claim named models.
# An answer earns 1 if its last number is that of the row's solution, and 0.1 more if it marks that number with ####.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gsm8k-rewards
data:
  rewards.py: |
    import re


    def marks_its_result(completions, **columns):
        return [float(bool(re.search(r"####\s*\S+\s*$", text))) for text in completions]
---
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: gsm8k
spec:
  model:
    uri: hf://Qwen/Qwen2.5-1.5B-Instruct
  dataset:
    uri: hf://openai/gsm8k
    subset: main
    system: Solve the problem step by step. End with a line that has "####" and the number.
    evalFraction: 0.03
  lora: {rank: 16}
  code:
    uri: configmap://gsm8k-rewards/rewards.py
  graders:
    - {builtin: number}
    - {function: "rewards:marks_its_result", weight: 0.1}
  generation: {maxNewTokens: 512}
  training:
    objective: grpo
    reinforcement: {groupSize: 8}
    batchSize: 32   # prompts, so a step samples 256 answers
    schedule: constant
  output:
    uri: pvc://models/gsm8k

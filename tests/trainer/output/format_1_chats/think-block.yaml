apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: think-block
spec:
  checkpoint:
    everySteps: 2
    keep: 1
  dataset:
    uri: data/training.jsonl
  lora:
    rank: 2
  model:
    chatTemplate: '{% for m in messages %}{{ ''<|im_start|>'' + m.role + ''\n'' }}{{
      ''<think></think>'' if m.role == ''assistant'' }}{{ m.content + ''<|im_end|>''
      }}{% endfor %}{% if add_generation_prompt %}{{ ''<|im_start|>assistant\n<think>\n''
      }}{% endif %}'
    uri: base
  output:
    uri: think-block-output
  training:
    batchSize: 2
    learningRate: 0.03

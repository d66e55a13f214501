# Two stages at once: supervised fine-tuning, and then DPO on its result. It needs a claim named work.
# The rows are model-written, and only enough to show the mechanism.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bakery
data:
  pairs.jsonl: |
    {"prompt": "Do you have rye bread?", "chosen": "Yes, we bake rye every morning.", "rejected": "Look at the shelf."}
    {"prompt": "When do you open?", "chosen": "We open at seven. See you then!", "rejected": "Early."}
    {"prompt": "Can I order a cake?", "chosen": "Gladly. Which day do you need it?", "rejected": "Not now."}
    {"prompt": "Is the soup vegan?", "chosen": "Yes, it is. Would you like a bowl?", "rejected": "No idea."}
    {"prompt": "Do you take cards?", "chosen": "Yes, we take all cards.", "rejected": "Read the sign."}
    {"prompt": "Are there nuts in this?", "chosen": "Yes, it has walnuts. The plain loaf has none.", "rejected": "Maybe."}
    {"prompt": "Can I sit outside?", "chosen": "Yes, please take any table.", "rejected": "If you must."}
    {"prompt": "Do you deliver?", "chosen": "Yes, we deliver within town.", "rejected": "Come and get it."}
  held-out.jsonl: |
    {"prompt": "Is this one fresh?", "chosen": "Yes, it came out an hour ago.", "rejected": "It is what it is."}
    {"prompt": "Could you slice it?", "chosen": "Gladly. Thick or thin?", "rejected": "Do it at home."}
    {"prompt": "Do you have oat milk?", "chosen": "Yes, we do. Would you like it warm?", "rejected": "Read the menu."}
    {"prompt": "Are you open on Sunday?", "chosen": "Yes, we are open until noon.", "rejected": "Look it up."}
---
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: sft
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    uri: configmap://bakery/pairs.jsonl
    columns: {prompt: prompt, completion: chosen}
  lora: {rank: 16}
  training: {batchSize: 4}
  output:
    uri: pvc://work/sft
---
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: dpo
spec:
  model:
    uri: job://sft
  dataset:
    uri: configmap://bakery/pairs.jsonl
    evalUri: configmap://bakery/held-out.jsonl
  lora: {}   # continues to train the first stage's adapter
  training:
    objective: dpo
    preference: {beta: 0.1}
    epochs: 4
    batchSize: 4
    learningRate: 2.0e-4   # far above the default, since there are so few steps
  output:
    uri: pvc://work/dpo

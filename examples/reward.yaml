# A reward model, which learns to score a polite answer above a curt one. It needs a claim named work.
# The rows are model-written, and only enough to show the mechanism.
apiVersion: v1
kind: ConfigMap
metadata:
  name: library
data:
  pairs.jsonl: |
    {"prompt": "Can I renew this book?", "chosen": "Of course. It is yours for three more weeks.", "rejected": "Use the machine."}
    {"prompt": "Where are the atlases?", "chosen": "Upstairs, by the window. I can show you.", "rejected": "Follow the signs."}
    {"prompt": "I lost my card.", "chosen": "No problem, I will make you a new one.", "rejected": "That is your fault."}
    {"prompt": "May I print here?", "chosen": "Yes, the printer is next to the desk.", "rejected": "If it works."}
    {"prompt": "Is there a quiet room?", "chosen": "Yes, on the second floor. It is free now.", "rejected": "Go and look."}
    {"prompt": "How much is my fine?", "chosen": "Just two euros. You can pay next time.", "rejected": "It is on your account."}
    {"prompt": "Do you have comics?", "chosen": "Yes, a whole shelf. Would you like a tip?", "rejected": "Somewhere."}
    {"prompt": "Can I reserve a title?", "chosen": "Gladly. We will write to you when it is in.", "rejected": "Do it online."}
  held-out.jsonl: |
    {"prompt": "When do you close?", "chosen": "At eight, so please take your time.", "rejected": "Read the door."}
    {"prompt": "Can my son get a card?", "chosen": "Of course, and it is free for children.", "rejected": "Not my job."}
    {"prompt": "Is there wifi?", "chosen": "Yes, I will write down the password for you.", "rejected": "Try it."}
    {"prompt": "I cannot find this novel.", "chosen": "Let me have a look for you.", "rejected": "Then it is out."}
---
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: rm
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    uri: configmap://library/pairs.jsonl
    evalUri: configmap://library/held-out.jsonl
  lora: {rank: 16}
  training:
    objective: reward
    epochs: 4
    batchSize: 4
  output:
    uri: pvc://work/rm
    merged: true   # a whole model in merged/, which needs no PEFT

# A first job for any cluster with a default storage class and a way to huggingface.co. It needs no GPU,
# and shows in a few minutes that images, storage and permissions work. The rows are model-written.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: first-job
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: first-job
data:
  rows.jsonl: |
    {"prompt": "When do you open?", "completion": "We open at nine."}
    {"prompt": "When do you close?", "completion": "We close at six."}
    {"prompt": "Do you deliver?", "completion": "Yes, within three days."}
    {"prompt": "Can I pay by card?", "completion": "Yes, we take cards and cash."}
---
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: first-job
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    uri: configmap://first-job/rows.jsonl
  output:
    uri: pvc://first-job/output
  lora: {}
  training: {epochs: 5, batchSize: 4}
  resources: {gpus: 0}

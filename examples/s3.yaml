# Data and output in a bucket, with no claim.
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: s3
spec:
  model:
    uri: hf://Qwen/Qwen3-8B
  dataset:
    uri: s3://my-bucket/tickets/*.parquet
    columns: {prompt: question, completion: answer}
  output:
    uri: s3://my-bucket/models/tickets
  lora: {}
  pod:
    envFrom:
      - secretRef: {name: s3}
    env:
      - {name: AWS_ENDPOINT_URL, value: "https://s3.example.com"}  # leave out on AWS

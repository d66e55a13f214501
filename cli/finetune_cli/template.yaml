# Only the three uri fields are required. Commented values are the defaults, unless marked as examples.
#   finetune check -f FILE     what the data holds
#   finetune plan -f FILE      which GPUs the job would get, and why
#   finetune submit -f FILE --watch
# To predict a label instead of generating text, start from `finetune init --label COLUMN`.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: $name
spec:
  model:
    uri: $model
  # hf://, pvc://claim/path, s3://bucket/key or configmap://name/key
  dataset:
    uri: $dataset
    # columns: {prompt: question, completion: answer}  # an example; detected when absent
    evalFraction: 0.05  # rows held out, to compare the loss before and after
  # Deleting the job never deletes its output.
  output:
    uri: $output
  lora: {rank: 16, alpha: 32}  # remove this line to train all weights
  training:
    epochs: 1
    # batchSize: 32  # examples in a step, however many GPUs there are
    # maxLength: 4096
    # learningRate: 2.0e-4  # 2.0e-5 without lora
  resources:
    gpus: auto  # the fewest that fit; 0 trains on CPU
    # vendor: any  # or nvidia, amd
    # gpuModels: [H100, MI300X]  # an example, in order of preference
  # checkpoint: {everySteps: 500, everyMinutes: 30, keep: 2}
  # pod:  # an example: the token for a gated model
  #   env:
  #     - name: HF_TOKEN
  #       valueFrom: {secretKeyRef: {name: huggingface, key: token}}

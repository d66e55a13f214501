# A classifier. Commented values are the defaults, unless marked as examples.
#   finetune check -f FILE     the labels, and the rows as the model reads them
#   finetune submit -f FILE --watch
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
    columns: {label: $label}  # add text: COLUMN if the text's column is not detected
    evalFraction: 0.1  # rows held out, to measure the accuracy
  # Deleting the job never deletes its output.
  output:
    uri: $output
    select: best  # export the step with the highest held-out accuracy
  # lora: {rank: 16, alpha: 32}  # an example, for a model that is too large to train in full
  training:
    objective: classification
    epochs: 5
    learningRate: 1.0e-4  # for a small encoder; try 2.0e-5 for a model of 100M parameters or more
    # batchSize: 32
    # maxLength: 256  # an example; longer texts are then truncated
  resources:
    gpus: auto  # the fewest that fit; 0 trains on CPU

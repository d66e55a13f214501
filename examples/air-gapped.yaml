# No route out: the model is on a claim, and the data is in an internal object store with a private CA.
# docs/install.md shows how to move the images to your own registry.
#   kubectl create configmap private-ca --from-file=ca.crt
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: air-gapped
spec:
  model:
    uri: pvc://model-mirror/Qwen3-8B
  dataset:
    uri: s3://datasets/support.jsonl
  output:
    uri: pvc://models/support-offline
  lora: {}
  pod:
    imagePullSecrets:
      - name: registry
    envFrom:
      - secretRef: {name: s3}
    env:
      - {name: AWS_ENDPOINT_URL, value: "https://s3.internal.example.com"}
      - {name: AWS_CA_BUNDLE, value: /etc/private-ca/ca.crt}
    volumes:
      - name: private-ca
        configMap: {name: private-ca}
    volumeMounts:
      - {name: private-ca, mountPath: /etc/private-ca, readOnly: true}

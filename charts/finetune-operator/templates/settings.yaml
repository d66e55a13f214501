apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "finetune.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "finetune.labels" . | nindent 4 }}
data:
  settings.json: |
    {{- include "finetune.settings" . | nindent 4 }}

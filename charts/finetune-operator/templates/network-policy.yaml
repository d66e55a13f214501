{{- if .Values.networkPolicy.enabled }}
{{- range concat (.Values.namespaces | default (list .Release.Namespace)) .Values.networkPolicy.extraNamespaces | uniq }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "finetune.name" $ }}-ranks
  namespace: {{ quote . }}
  labels: {{- include "finetune.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {finetune.dev/stage: train}
  policyTypes: [Ingress]
  ingress:
    # The rendezvous and the collectives use any port, and have no authentication.
    - from:
        - podSelector:
            matchLabels: {finetune.dev/stage: train}
    # Read-only, for the operator and Prometheus.
    - ports:
        - {port: progress, protocol: TCP}
{{- end }}
{{- end }}

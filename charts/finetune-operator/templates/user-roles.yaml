# Merged into Kubernetes' own view, edit and admin roles.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "finetune.name" . }}-view
  labels:
    {{- include "finetune.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [finetune.dev], resources: [finetunejobs, finetunejobs/status], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "finetune.name" . }}-edit
  labels:
    {{- include "finetune.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [finetune.dev], resources: [finetunejobs], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}

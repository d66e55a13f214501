{{- define "finetune.name" -}}
{{ ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "finetune.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "finetune.labels" -}}
{{ include "finetune.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list .Values.images KEY). */}}
{{- define "finetune.image" -}}
{{- $images := first . }}
{{- $image := get $images (last .) }}
{{- if and $images.registry $image }}{{ trimSuffix "/" $images.registry }}/{{ base $image }}{{ else }}{{ $image }}{{ end }}
{{- end }}

{{/* The name of the admission policy and its binding, or nothing. `helm upgrade --reuse-values` may lack the value. */}}
{{- define "finetune.submitterPolicy" -}}
{{- if dig "record" true (.Values.submitter | default dict) }}{{ include "finetune.name" . }}-submitter{{ end }}
{{- end }}

{{- define "finetune.settings" -}}
{{- $images := dict }}
{{- range list "cpu" "nvidia" "nvidiaCuda13" "amd" "nvidiaVllm" "nvidiaCuda13Vllm" "amdVllm" }}
{{- $_ := set $images . (include "finetune.image" (list $.Values.images .)) }}
{{- end }}
{{- $trainer := dict
  "imagePullPolicy" .Values.images.pullPolicy
  "imagePullSecrets" .Values.images.pullSecrets
  "podSecurityContext" (.Values.trainer.podSecurityContext | default dict)
  "prepareResources" (.Values.trainer.prepareResources | default dict)
  "trainOnCpu" .Values.testing.trainOnCpu }}
{{- dict
  "namespaces" .Values.namespaces
  "logLevel" .Values.operator.logLevel
  "security" .Values.security
  "submitterPolicy" (include "finetune.submitterPolicy" . | default nil)
  "timing" .Values.timing
  "maxSetbacks" (.Values.maxSetbacks | default 20)
  "trainer" $trainer
  "defaults" (.Values.defaults | default dict)
  "namespaceDefaults" (.Values.namespaceDefaults | default dict)
  "placement" (dict "images" $images "gpus" (.Values.gpus | default dict))
  | toPrettyJson }}
{{- end }}

{{/* Takes a set of defaults. Every user may read the result, so it leaves out `env`, which can hold a secret. */}}
{{- define "finetune.publicDefaults" -}}
{{- $pod := pick (.pod | default dict) "envFrom" "image" "imagePullSecrets" "nodeSelector" "serviceAccountName" "tolerations" "volumeMounts" "volumes" }}
{{- $public := dict "pod" $pod "podSecurityContext" (.podSecurityContext | default dict) }}
{{- if .cacheUri }}
{{- $_ := set $public "cacheUri" .cacheUri }}
{{- end }}
{{- toJson $public }}
{{- end }}

{{- define "finetune.podSettings" -}}
{{- $settings := include "finetune.settings" . | fromJson }}
{{- $byNamespace := dict }}
{{- range $namespace, $defaults := $settings.namespaceDefaults }}
{{- $_ := set $byNamespace $namespace (include "finetune.publicDefaults" $defaults | fromJson) }}
{{- end }}
{{- dict
  "trainer" $settings.trainer
  "placement" (pick $settings.placement "images")
  "defaults" (include "finetune.publicDefaults" $settings.defaults | fromJson)
  "namespaceDefaults" $byNamespace
  | toJson }}
{{- end }}

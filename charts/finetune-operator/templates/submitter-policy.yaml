{{- with include "finetune.submitterPolicy" . }}
# The policy covers every namespace, as the CRD does. If it followed `namespaces`, the jobs of a namespace that is added
# later would look as if it had checked them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ . }}
  labels: {{- include "finetune.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # The status subresource is left out, because the API server ignores annotations in a write to it.
    resourceRules:
      - {apiGroups: [finetune.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [finetunejobs]}
  variables:
    - name: submitter
      expression: object.metadata.?annotations[?'finetune.dev/submitter'].orValue('')
    - name: restorers
      expression: {{ ($.Values.submitter).restorers | default list | toJson | quote }}
  validations:
    - expression: >-
        request.operation != 'CREATE' || variables.submitter in ['', request.userInfo.username]
        || request.userInfo.username in variables.restorers
      reason: Forbidden
      message: >-
        the annotation finetune.dev/submitter must be your own user name, as `kubectl auth whoami` shows it. Remove it
        from the manifest, or use `kubectl finetune submit`, which sets it
    # `kubectl replace` drops an annotation that its manifest lacks. That loses nothing once the operator has written
    # the first status, which is the only time that it reads the annotation.
    - expression: >-
        request.operation != 'UPDATE'
        || variables.submitter == oldObject.metadata.?annotations[?'finetune.dev/submitter'].orValue('')
        || (oldObject.?status.?observedGeneration.orValue(0) > 0
        && (variables.submitter == '' || variables.submitter == oldObject.?status.?submitter.orValue('')))
      reason: Forbidden
      message: >-
        the annotation finetune.dev/submitter says who created the job, so it cannot be added or changed, and it can be
        removed only after the job has got a status. Keep it as it is, or delete the job and create it again
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels: {{- include "finetune.labels" $ | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}

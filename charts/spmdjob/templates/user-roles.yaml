{{- if and .Values.userRoles (not .Values.namespaces) }}
{{- $read := list "get" "list" "watch" }}
{{- $write := list "create" "update" "patch" "delete" "deletecollection" }}
{{- range $role, $verbs := dict "view" $read "edit" (concat $read $write) }}
---
# Nobody is given status: it is the operator's memory.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels:
    {{- include "spmdjob.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [spmdjob.dev]
    resources: [spmdjobs]
    verbs: {{ toJson $verbs }}
{{- end }}
{{- end }}

{{- $monitoring := include "spmdjob.monitoring" . | fromJson }}
{{- if $monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "spmdjob.labelsWith" (list . $monitoring.dashboard.labels) }}
data:
  spmdjob.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

{{- define "spmdjob.selector" -}}
app.kubernetes.io/name: spmdjob
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "spmdjob.labels" -}}
{{ include "spmdjob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Given the root and the user's own labels, which win. */}}
{{- define "spmdjob.labelsWith" -}}
{{ mergeOverwrite (include "spmdjob.labels" (first .) | fromYaml) (last . | default dict) | toJson }}
{{- end }}

{{/* The Service's name, and so Prometheus' `job` label. */}}
{{- define "spmdjob.metricsName" -}}
{{ .Release.Name }}-metrics
{{- end }}

{{- define "spmdjob.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "spmdjob.labels" . | nindent 2 }}
{{- end }}

{{- define "spmdjob.image" -}}
{{ required "No image is published. Build one with `make images REGISTRY=...`, push it, and add --set image.repository=REGISTRY/spmdjob-operator,image.tag=TAG" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

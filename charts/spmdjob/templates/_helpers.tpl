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

{{/*
The monitoring values, as JSON. `helm upgrade --reuse-values` does not read values.yaml, so the
defaults that an earlier release lacks are repeated here.
*/}}
{{- define "spmdjob.monitoring" -}}
{{- $defaults := dict
  "service" dict
  "serviceMonitor" (dict "interval" "30s")
  "alerts" (dict "maxRestartsPerHour" 20 "minGoodput" 0.5)
  "dashboard" (dict "labels" (dict "grafana_dashboard" "1")) -}}
{{- range $name, $given := .Values.monitoring -}}
{{- range $key, $value := $given -}}
{{- $_ := set (get $defaults $name) $key $value -}}
{{- end -}}
{{- end -}}
{{ toJson $defaults }}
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

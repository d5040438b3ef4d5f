{{- $monitoring := include "spmdjob.monitoring" . | fromJson }}
{{- $monitor := $monitoring.serviceMonitor }}
{{- if or $monitoring.service.enabled $monitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "spmdjob.metricsName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "spmdjob.labels" . | nindent 4 }}
spec:
  # Each replica is scraped by itself, and most of all when it is not ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "spmdjob.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: probes}
{{- end }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "spmdjob.labelsWith" (list . $monitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "spmdjob.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ $monitor.interval }}}
{{- end }}

{{- $name := include "kvoffload.name" . }}
{{- $labels := merge (include "kvoffload.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvoffload
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  endpoints:
    - port: http
      path: /metrics
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  groups:
    {{- (.Files.Get "files/alerts.yaml" | fromYaml).groups | required "files/alerts.yaml has no rules: it must be a link to docs/monitoring" | toYaml | nindent 4 }}
    - name: kvoffload-service
      rules:
        - alert: KVOffloadServiceDown
          expr: up{namespace="{{ .Release.Namespace }}", service="{{ $name }}-metrics"} == 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: The cache service of {{ "{{ $labels.node }}" }} is down
            description: The node's engines go on without its RAM. The log of the service's pod has the cause.
        - alert: KVOffloadDriveAway
          expr: kvoffload_service_drive_up{namespace="{{ .Release.Namespace }}", service="{{ $name }}-metrics"} == 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: The cache of {{ "{{ $labels.node }}" }} cannot use its drive {{ "{{ $labels.drive }}" }}
            description: The other drives go on. Run kvoffload doctor in the service's pod for the cause.
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  kvoffload.json: {{ .Files.Get "files/grafana.json" | quote }}
{{- end }}

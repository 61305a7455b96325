apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvoffload.name" . }}-settings
  labels: {{- include "kvoffload.labels" (list . "service") | nindent 4 }}
data: {{- include "kvoffload.settings" . | nindent 2 }}

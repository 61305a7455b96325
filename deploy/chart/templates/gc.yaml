{{- if and .Values.gc.enabled .Values.shared.url }}
{{- $labels := include "kvoffload.labels" (list . "gc") }}
{{- $memory := include "kvoffload.sum" (list .Values.gc.memory) -}}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "kvoffload.name" . }}-gc
  labels: {{- $labels | nindent 4 }}
spec:
  schedule: {{ quote .Values.gc.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 43200 # or a job that hangs would forbid all later ones
      template:
        metadata:
          labels: {{- $labels | nindent 12 }}
        spec:
          {{- include "kvoffload.pod" (list . .Values.service.user) | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: gc
              image: {{ include "kvoffload.image" . }}
              command: [kvoffload, gc]
              args:
                - {{ print "--shared=" .Values.shared.url | quote }}
                {{- with .Values.gc.olderThan }}
                - {{ print "--older-than=" . | quote }}
                {{- end }}
                {{- with .Values.gc.maxSize }}
                - --max-size={{ . }}
                {{- end }}
              {{- with include "kvoffload.credentials" . }}
              envFrom: {{- nindent 16 . }}
              {{- end }}
              env:
                {{- include "kvoffload.env" . | nindent 16 }}
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
              resources:
                requests: {cpu: 500m, memory: {{ $memory }}}
                limits: {memory: {{ $memory }}}
              securityContext: {{- include "kvoffload.restrictions" . | nindent 16 }}
              volumeMounts: {{- include "kvoffload.mounts" . | nindent 16 }}
          volumes: {{- include "kvoffload.volumes" . | nindent 12 }}
{{- end }}

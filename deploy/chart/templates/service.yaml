{{- $labels := include "kvoffload.labels" (list . "service") }}
{{- $memory := include "kvoffload.sum" (list .Values.service.ownMemory .Values.ramSize .Values.stagingSize) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvoffload.name" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a store has one service at a time
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/settings: {{ include "kvoffload.settings" . | sha256sum | quote }}
    spec:
      {{- include "kvoffload.pod" (list . .Values.service.user) | nindent 6 }}
      {{- with .Values.service.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: 30 # it writes its hottest blocks for up to 20
      {{- if .Values.store.prepare }}
      initContainers:
        # The kubelet makes a hostPath for root alone, and applies no fsGroup to it.
        - name: prepare
          image: {{ include "kvoffload.image" . }}
          command: [install, -d, -g, {{ int64 .Values.group | quote }}, -m, "2770", /var/cache/kv]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            {{- include "kvoffload.restrictions" . | nindent 12 }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            - {name: store, mountPath: /var/cache/kv}
      {{- end }}
      containers:
        - name: service
          image: {{ include "kvoffload.image" . }}
          command: [kvoffload, serve]
          args:
            - --ram-size={{ .Values.ramSize }}
            - --staging-size={{ .Values.stagingSize }}
            - {{ print "--host=" .Values.listenAddress | quote }}
            - --port={{ .Values.service.port }}
          envFrom:
            - configMapRef: {name: {{ include "kvoffload.name" . }}-settings}
            {{- include "kvoffload.credentials" . | nindent 12 }}
          env:
            {{- include "kvoffload.env" . | nindent 12 }}
            # A CUDA image otherwise gets all of the node's GPUs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: http, containerPort: {{ .Values.service.port }}}
          # After a crash, the store is checked before the port opens.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          # A restart empties the RAM, so it takes a minute of failures.
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: {{ quote .Values.service.cpu }}, memory: {{ $memory }}}
            limits: {memory: {{ $memory }}}
          securityContext: {{- include "kvoffload.restrictions" . | nindent 12 }}
          volumeMounts: {{- include "kvoffload.storeMounts" . | nindent 12 }}
      volumes: {{- include "kvoffload.storeVolumes" . | nindent 8 }}
---
# For Prometheus alone: engines reach the service through the store's folder.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvoffload.name" . }}-metrics
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}

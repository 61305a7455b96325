{{- if .Values.engine.enabled }}
{{- $engine := .Values.engine }}
{{- $labels := include "kvoffload.labels" (list . "engine") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvoffload.name" . }}-engine
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $engine.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  progressDeadlineSeconds: 2400
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod may need the old one's GPUs
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/settings: {{ include "kvoffload.settings" . | sha256sum | quote }}
    spec:
      {{- include "kvoffload.pod" (list . $engine.user) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: vllm
          image: {{ include "kvoffload.image" . }}
          command: [vllm, serve]
          args:
            - {{ required "engine.model is required: a name on Hugging Face, or a folder under /models" $engine.model | quote }}
            - '--kv-transfer-config={"kv_connector": "KVOffloadConnector", "kv_role": "kv_both"}'
            - {{ print "--host=" .Values.listenAddress | quote }}
            - --port={{ $engine.port }}
            - --shutdown-timeout=30
            - --enable-prompt-tokens-details
            {{- if gt (int $engine.gpus) 1 }}
            - --tensor-parallel-size={{ $engine.gpus }}
            {{- end }}
            {{- range $engine.args }}
            - {{ quote . }}
            {{- end }}
          envFrom:
            - configMapRef: {name: {{ include "kvoffload.name" . }}-settings}
            {{- include "kvoffload.credentials" . | nindent 12 }}
          env:
            {{- include "kvoffload.env" . | nindent 12 }}
            {{- range $engine.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $engine.port }}}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: {{ quote $engine.cpu }}, memory: {{ include "kvoffload.sum" (list $engine.ownMemory) }}}
            limits:
              # While the node's service is away, the engine starts one of its own. The service's request has
              # reserved that memory on the node, so only this limit counts it again.
              memory: {{ include "kvoffload.sum" (list $engine.ownMemory .Values.ramSize .Values.stagingSize) }}
              {{- with $engine.gpus }}
              nvidia.com/gpu: {{ . }}
              {{- end }}
          securityContext: {{- include "kvoffload.restrictions" . | nindent 12 }}
          volumeMounts:
            {{- include "kvoffload.storeMounts" . | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            {{- if $engine.modelVolume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
      volumes:
        {{- include "kvoffload.storeVolumes" . | nindent 8 }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ include "kvoffload.sum" (list $engine.shmSize) }}}}
        {{- with $engine.modelVolume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvoffload.name" . }}-engine
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ $engine.port }}, targetPort: http}
{{- end }}

{{/* The start of every object's name, short enough for a CronJob's 52 characters. */}}
{{- define "kvoffload.name" -}}
{{ contains "kvoffload" .Release.Name | ternary .Release.Name (print .Release.Name "-kvoffload") | trunc 42 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "kvoffload.labels" -}}
app.kubernetes.io/name: kvoffload
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The sum of a list of sizes, as a Kubernetes quantity. */}}
{{- define "kvoffload.sum" -}}
{{- $units := dict "" 1 "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $bytes := 0 }}
{{- range toStrings . }}
{{- $bytes = addf $bytes (mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[MGT]i?" .))) }}
{{- end }}
{{- divf $bytes 1048576 | ceil | int64 }}Mi
{{- end }}

{{/* What every pod's spec has. Takes (list $ USER). */}}
{{- define "kvoffload.pod" -}}
{{- $values := (first .).Values -}}
# A Service named vllm would otherwise set VLLM_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . | int64 }}
  runAsGroup: {{ int64 $values.group }}
  fsGroup: {{ int64 $values.group }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kvoffload.image" -}}
{{ required "image is required: build one from deploy/Dockerfile, and give its name and tag" .Values.image | quote }}
{{- end }}

{{- define "kvoffload.restrictions" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* Variables, mounts and volumes of every pod: somewhere to write, and the way to the shared tier. */}}
{{- define "kvoffload.env" -}}
- {name: HOME, value: /home/kvoffload}
# PyTorch and vLLM ask for the user's name, and the image's /etc/passwd may not have this uid.
- {name: USER, value: kvoffload}
{{- range $name, $value := .Values.shared.env }}
- {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{- define "kvoffload.credentials" -}}
{{- with .Values.shared.credentialsSecret -}}
- secretRef: {name: {{ quote . }}}
{{- end }}
{{- end }}

{{- define "kvoffload.mounts" -}}
- {name: home, mountPath: /home/kvoffload}
- {name: tmp, mountPath: /tmp}
{{- if .Values.shared.volume }}
- {name: shared, mountPath: {{ trimPrefix "file://" .Values.shared.url | quote }}}
{{- end }}
{{- end }}

{{- define "kvoffload.volumes" -}}
{{- if ne (hasPrefix "file://" .Values.shared.url) (not (empty .Values.shared.volume)) }}
{{- fail "shared.volume and a shared.url that starts with file:// go together: give both or neither" }}
{{- end -}}
- {name: home, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- with .Values.shared.volume }}
- {{ merge (dict "name" "shared") . | toJson }}
{{- end }}
{{- end }}

{{/* The same for the service and the engines, with the store, its drives and the key besides. */}}
{{- define "kvoffload.storeMounts" -}}
{{ include "kvoffload.mounts" . }}
- {name: store, mountPath: /var/cache/kv}
{{- range $number, $path := .Values.drives }}
{{- /* At the node's own path, which the store remembers. A drive that is mounted later appears in the pod. */}}
- {name: drive-{{ $number }}, mountPath: {{ quote $path }}, mountPropagation: HostToContainer}
{{- end }}
{{- if .Values.encryption.secretName }}
- {name: keys, mountPath: /run/kvoffload, readOnly: true}
{{- end }}
{{- end }}

{{- define "kvoffload.storeVolumes" -}}
{{ include "kvoffload.volumes" . }}
- name: store
  hostPath:
    path: {{ quote .Values.store.hostPath }}
    type: {{ .Values.store.prepare | ternary "DirectoryOrCreate" "Directory" }}
{{- range $number, $path := .Values.drives }}
{{- if eq $path "/var/cache/kv" }}
{{- fail "drives cannot list /var/cache/kv, where the pods mount the store: list the mount point of its drive" }}
{{- end }}
{{- /* With no type, a drive that fails its check keeps no pod from starting. */}}
- {name: drive-{{ $number }}, hostPath: {path: {{ quote $path }}}}
{{- end }}
{{- with .Values.encryption.secretName }}
- name: keys
  secret:
    secretName: {{ quote . }}
    defaultMode: 0440 # a key that every user can read is refused
    items: [{key: {{ quote $.Values.encryption.entry }}, path: keys}]
{{- end }}
{{- end }}

{{/* The settings on which a service and its engines must agree. */}}
{{- define "kvoffload.settings" -}}
KVOFFLOAD_STORE: /var/cache/kv
KVOFFLOAD_DISK_SIZE: {{ quote .Values.diskSize }}
KVOFFLOAD_DRIVES: {{ toJson .Values.drives | quote }}
{{- with .Values.shared.url }}
KVOFFLOAD_SHARED: {{ quote . }}
{{- end }}
{{- if .Values.encryption.secretName }}
KVOFFLOAD_ENCRYPTION_KEY_FILE: /run/kvoffload/keys
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- /* YAML has made booleans of a bare on and off, and every setting that takes true takes on. */}}
{{- if kindIs "bool" $value }}{{ $value = ternary "on" "off" $value }}{{ end }}
KVOFFLOAD_{{ upper $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}

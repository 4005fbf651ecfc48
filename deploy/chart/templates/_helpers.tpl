{{/* A variable from the Secret. It is given the root, the variable, the key and whether that is optional. */}}
{{- define "shardrec.secret" -}}
- name: {{ index . 1 }}
  valueFrom: {secretKeyRef: {name: {{ (index . 0).Values.secret | quote }}, key: {{ index . 2 }}, optional: {{ index . 3 }}}}
{{- end }}

{{/* What every pod needs to reach the bucket. */}}
{{- define "shardrec.storage" -}}
- {name: SHARDREC_STORAGE_URL, value: {{ required "storageUrl is required" .Values.storageUrl | quote }}}
- {name: SHARDREC_CACHE_GB, value: {{ .Values.cacheGB | quote }}}
{{ include "shardrec.secret" (list . "AWS_ACCESS_KEY_ID" "aws-access-key-id" true) }}
{{ include "shardrec.secret" (list . "AWS_SECRET_ACCESS_KEY" "aws-secret-access-key" true) }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "shardrec.rayToken" -}}
- {name: RAY_AUTH_MODE, value: token}
{{ include "shardrec.secret" (list . "RAY_AUTH_TOKEN" "ray" false) }}
{{- end }}

{{- define "shardrec.pod" -}}
securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ . | quote }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "shardrec.unprivileged" -}}
securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{/* The pod of a Ray node. It is given the root, the node's values, and whether it is the head. */}}
{{- define "shardrec.rayNode" -}}
{{- $ := index . 0 }}
{{- $node := index . 1 -}}
{{ include "shardrec.pod" $ }}
{{- with $node.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $node.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
containers:
  - name: ray
    image: {{ $node.image | default $.Values.image | quote }}
    {{- include "shardrec.unprivileged" $ | nindent 4 }}
    env:
      - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
      {{- include "shardrec.rayToken" $ | nindent 6 }}
      {{- include "shardrec.storage" $ | nindent 6 }}
      {{- if index . 2 }}
      {{- include "shardrec.secret" (list $ "SHARDREC_DATABASE_URL" "database" false) | nindent 6 }}
      {{- end }}
      {{- with $.Values.api.env }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    resources: {{ toJson $node.resources }}
    # KubeRay's own probes need wget, which the image lacks.
    {{- range list "readinessProbe" "livenessProbe" }}
    {{ . }}:
      exec: {command: [python, -m, service.node, probe, raylet]}
      initialDelaySeconds: 20
      timeoutSeconds: 10
    {{- end }}
    volumeMounts:
      - {name: cache, mountPath: /data}
      - {name: ray, mountPath: /home/shardrec/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
volumes:
  - {name: cache, emptyDir: {}}
  - {name: ray, configMap: {name: {{ $.Release.Name }}-ray}}
{{- end }}

{{- range $role := list "api" "inference" }}
{{- $name := printf "%s-%s" $.Release.Name $role }}
{{- $values := index $.Values $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: {{ $values.replicas }}
  selector: {matchLabels: {app: {{ $name }}}}
  template:
    metadata: {labels: {app: {{ $name }}}}
    spec:
      {{- include "shardrec.pod" $ | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      containers:
        - name: {{ $role }}
          image: {{ $.Values.image | quote }}
          {{- include "shardrec.unprivileged" $ | nindent 10 }}
          command: [shardrec, serve, --host=0.0.0.0]
          args:
            {{- if eq $role "api" }}
            - --ray-address=http://{{ $.Release.Name }}-head-svc:8265
            {{- range $values.allowUrls }}
            - {{ printf "--allow-url=%s" . | quote }}
            {{- end }}
            {{- else }}
            - --role=inference
            - --workers={{ $values.workers }}
            {{- end }}
          env:
            {{- include "shardrec.storage" $ | nindent 12 }}
            {{- include "shardrec.secret" (list $ "SHARDREC_DATABASE_URL" "database" false) | nindent 12 }}
            {{- include "shardrec.secret" (list $ "SHARDREC_API_KEY" "api" false) | nindent 12 }}
            {{- include "shardrec.secret" (list $ "SHARDREC_EVENTS_KEY" "events" true) | nindent 12 }}
            {{- if eq $role "api" }}
            {{- include "shardrec.secret" (list $ "SHARDREC_ADMIN_KEY" "admin" false) | nindent 12 }}
            {{- include "shardrec.secret" (list $ "RAY_AUTH_TOKEN" "ray" false) | nindent 12 }}
            {{- with $values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
            {{- end }}
          ports: [{name: http, containerPort: 8000}]
          resources: {{ toJson $values.resources }}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, initialDelaySeconds: 60}
          # The Service goes on sending requests for a moment after the pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          volumeMounts: [{name: cache, mountPath: /data}]
      volumes: [{name: cache, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec: {selector: {app: {{ $name }}}, ports: [{name: http, port: 8000}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: {{ $name }}}}}
{{- end }}

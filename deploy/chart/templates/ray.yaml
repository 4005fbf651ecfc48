# With this file in HOME, Ray's head does not ask the cloud's metadata addresses.
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}-ray}
data: {ray_bootstrap_config.yaml: "{}"}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: {{ .Release.Name }}}
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 600  # a job's nodes are idle between its stages
    env:
      {{- include "shardrec.rayToken" . | nindent 6 }}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0}
    template:
      spec:
        {{- include "shardrec.rayNode" (list . .Values.ray.head true) | nindent 8 }}
  workerGroupSpecs:
    - groupName: workers
      replicas: {{ .Values.ray.workers.minReplicas }}
      minReplicas: {{ .Values.ray.workers.minReplicas }}
      maxReplicas: {{ .Values.ray.workers.maxReplicas }}
      rayStartParams: {}
      template:
        spec:
          {{- include "shardrec.rayNode" (list . .Values.ray.workers false) | nindent 10 }}

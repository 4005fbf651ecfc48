# The chart in deploy/chart with its defaults. Change that, and run `make manifest`.
---
# Source: shardrec/templates/servers.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: shardrec-api}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: shardrec-api}}}
---
# Source: shardrec/templates/servers.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: shardrec-inference}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: shardrec-inference}}}

---
# Source: shardrec/templates/ray.yaml
# With this file in HOME, Ray's head does not ask the cloud's metadata addresses.
apiVersion: v1
kind: ConfigMap
metadata: {name: shardrec-ray}
data: {ray_bootstrap_config.yaml: "{}"}
---
# Source: shardrec/templates/servers.yaml
apiVersion: v1
kind: Service
metadata: {name: shardrec-api}
spec: {selector: {app: shardrec-api}, ports: [{name: http, port: 8000}]}
---
# Source: shardrec/templates/servers.yaml
apiVersion: v1
kind: Service
metadata: {name: shardrec-inference}
spec: {selector: {app: shardrec-inference}, ports: [{name: http, port: 8000}]}
---
# Source: shardrec/templates/servers.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: shardrec-api}
spec:
  replicas: 2
  selector: {matchLabels: {app: shardrec-api}}
  template:
    metadata: {labels: {app: shardrec-api}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      containers:
        - name: api
          image: "shardrec:cpu"
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          command: [shardrec, serve, --host=0.0.0.0]
          args:
            - --ray-address=http://shardrec-head-svc:8265
          env:
            - {name: SHARDREC_STORAGE_URL, value: "s3://shardrec/home"}
            - {name: SHARDREC_CACHE_GB, value: "20"}
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: "shardrec", key: aws-access-key-id, optional: true}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: "shardrec", key: aws-secret-access-key, optional: true}}
            - name: SHARDREC_DATABASE_URL
              valueFrom: {secretKeyRef: {name: "shardrec", key: database, optional: false}}
            - name: SHARDREC_API_KEY
              valueFrom: {secretKeyRef: {name: "shardrec", key: api, optional: false}}
            - name: SHARDREC_EVENTS_KEY
              valueFrom: {secretKeyRef: {name: "shardrec", key: events, optional: true}}
            - name: SHARDREC_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: "shardrec", key: admin, optional: false}}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: "shardrec", key: ray, optional: false}}
          ports: [{name: http, containerPort: 8000}]
          resources: {"requests":{"cpu":"500m","memory":"2Gi"}}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, initialDelaySeconds: 60}
          # The Service goes on sending requests for a moment after the pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          volumeMounts: [{name: cache, mountPath: /data}]
      volumes: [{name: cache, emptyDir: {}}]
---
# Source: shardrec/templates/servers.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: shardrec-inference}
spec:
  replicas: 2
  selector: {matchLabels: {app: shardrec-inference}}
  template:
    metadata: {labels: {app: shardrec-inference}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      containers:
        - name: inference
          image: "shardrec:cpu"
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          command: [shardrec, serve, --host=0.0.0.0]
          args:
            - --role=inference
            - --workers=1
          env:
            - {name: SHARDREC_STORAGE_URL, value: "s3://shardrec/home"}
            - {name: SHARDREC_CACHE_GB, value: "20"}
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: "shardrec", key: aws-access-key-id, optional: true}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: "shardrec", key: aws-secret-access-key, optional: true}}
            - name: SHARDREC_DATABASE_URL
              valueFrom: {secretKeyRef: {name: "shardrec", key: database, optional: false}}
            - name: SHARDREC_API_KEY
              valueFrom: {secretKeyRef: {name: "shardrec", key: api, optional: false}}
            - name: SHARDREC_EVENTS_KEY
              valueFrom: {secretKeyRef: {name: "shardrec", key: events, optional: true}}
          ports: [{name: http, containerPort: 8000}]
          resources: {"requests":{"cpu":"1","memory":"2Gi"}}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, initialDelaySeconds: 60}
          # The Service goes on sending requests for a moment after the pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          volumeMounts: [{name: cache, mountPath: /data}]
      volumes: [{name: cache, emptyDir: {}}]
---
# Source: shardrec/templates/ray.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: shardrec}
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 600  # a job's nodes are idle between its stages
    env:
      - {name: RAY_AUTH_MODE, value: token}
      - name: RAY_AUTH_TOKEN
        valueFrom: {secretKeyRef: {name: "shardrec", key: ray, optional: false}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0}
    template:
      spec:
        securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: ray
            image: "shardrec:cpu"
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: "shardrec", key: ray, optional: false}}
              - {name: SHARDREC_STORAGE_URL, value: "s3://shardrec/home"}
              - {name: SHARDREC_CACHE_GB, value: "20"}
              - name: AWS_ACCESS_KEY_ID
                valueFrom: {secretKeyRef: {name: "shardrec", key: aws-access-key-id, optional: true}}
              - name: AWS_SECRET_ACCESS_KEY
                valueFrom: {secretKeyRef: {name: "shardrec", key: aws-secret-access-key, optional: true}}
              - name: SHARDREC_DATABASE_URL
                valueFrom: {secretKeyRef: {name: "shardrec", key: database, optional: false}}
            resources: {"limits":{"cpu":"2","memory":"8Gi"}}
            # KubeRay's own probes need wget, which the image lacks.
            readinessProbe:
              exec: {command: [python, -m, service.node, probe, raylet]}
              initialDelaySeconds: 20
              timeoutSeconds: 10
            livenessProbe:
              exec: {command: [python, -m, service.node, probe, raylet]}
              initialDelaySeconds: 20
              timeoutSeconds: 10
            volumeMounts:
              - {name: cache, mountPath: /data}
              - {name: ray, mountPath: /home/shardrec/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        volumes:
          - {name: cache, emptyDir: {}}
          - {name: ray, configMap: {name: shardrec-ray}}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: ray
              image: "shardrec:cpu"
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: "shardrec", key: ray, optional: false}}
                - {name: SHARDREC_STORAGE_URL, value: "s3://shardrec/home"}
                - {name: SHARDREC_CACHE_GB, value: "20"}
                - name: AWS_ACCESS_KEY_ID
                  valueFrom: {secretKeyRef: {name: "shardrec", key: aws-access-key-id, optional: true}}
                - name: AWS_SECRET_ACCESS_KEY
                  valueFrom: {secretKeyRef: {name: "shardrec", key: aws-secret-access-key, optional: true}}
              resources: {"limits":{"cpu":"2","memory":"8Gi"}}
              # KubeRay's own probes need wget, which the image lacks.
              readinessProbe:
                exec: {command: [python, -m, service.node, probe, raylet]}
                initialDelaySeconds: 20
                timeoutSeconds: 10
              livenessProbe:
                exec: {command: [python, -m, service.node, probe, raylet]}
                initialDelaySeconds: 20
                timeoutSeconds: 10
              volumeMounts:
                - {name: cache, mountPath: /data}
                - {name: ray, mountPath: /home/shardrec/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
          volumes:
            - {name: cache, emptyDir: {}}
            - {name: ray, configMap: {name: shardrec-ray}}

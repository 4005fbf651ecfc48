# Needs the KubeRay operator, the image of deploy/Dockerfile where the cluster can pull it, and:
#   kubectl create secret generic shardrec --from-literal=ray="$(openssl rand -hex 32)" \
#     --from-literal=admin="$(openssl rand -hex 32)" --from-literal=api="$(openssl rand -hex 32)"
# For live data, add `events`, a key, and `database`, the URL of your PostgreSQL.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shardrec}
spec:
  accessModes: [ReadWriteMany]  # docs/deployment.md has the mount options
  resources: {requests: {storage: 100Gi}}
---
# With this file in HOME, Ray's head does not ask the cloud's metadata addresses.
apiVersion: v1
kind: ConfigMap
metadata: {name: shardrec-ray}
data: {ray_bootstrap_config.yaml: "{}"}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: shardrec}
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 600  # a job's nodes are idle while it prepares its data
    env:
      - {name: RAY_AUTH_MODE, value: token}
      - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: shardrec, key: ray}}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0}
    template: &node
      spec:
        securityContext: {runAsNonRoot: true, fsGroup: 1000}
        containers:
          - name: ray
            image: shardrec:cpu
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: shardrec, key: ray}}}
            resources: {limits: {cpu: "2", memory: 8Gi}}
            # KubeRay's own probes need wget, which the image lacks.
            readinessProbe: &raylet
              exec: {command: [python, -m, service.node, probe, raylet]}
              initialDelaySeconds: 20
              timeoutSeconds: 10
            livenessProbe: *raylet
            volumeMounts:
              - {name: data, mountPath: /data}
              - name: ray
                mountPath: /home/shardrec/ray_bootstrap_config.yaml
                subPath: ray_bootstrap_config.yaml
        volumes:
          - {name: data, persistentVolumeClaim: {claimName: shardrec}}
          - {name: ray, configMap: {name: shardrec-ray}}
  workerGroupSpecs:
    - {groupName: workers, replicas: 2, minReplicas: 2, maxReplicas: 16, rayStartParams: {}, template: *node}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shardrec-api}
spec:
  replicas: 1  # the job database has one writer
  strategy: {type: Recreate}
  selector: {matchLabels: {app: shardrec-api}}
  template:
    metadata: {labels: {app: shardrec-api}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      terminationGracePeriodSeconds: 40
      # fsGroup is not applied to ReadWriteMany volumes. Where the server refuses root the change
      # of owner, export the volume as user 1000's.
      initContainers:
        - name: own-volume
          image: shardrec:cpu
          command: [sh, -c, 'test "$(stat -c %u /data)" = 1000 || chown 1000:1000 /data || true']
          securityContext: {runAsUser: 0, runAsNonRoot: false}
          volumeMounts: [{name: data, mountPath: /data}]
      containers:
        - name: api
          image: shardrec:cpu
          command: [shardrec, serve, --host=0.0.0.0, --data-root=/data/files,
                    "--ray-address=http://shardrec-head-svc:8265"]
          env:
            - {name: SHARDREC_ADMIN_KEY, valueFrom: {secretKeyRef: {name: shardrec, key: admin}}}
            - {name: SHARDREC_API_KEY, valueFrom: {secretKeyRef: {name: shardrec, key: api}}}
            - name: SHARDREC_EVENTS_KEY
              valueFrom: {secretKeyRef: {name: shardrec, key: events, optional: true}}
            - name: SHARDREC_DATABASE_URL
              valueFrom: {secretKeyRef: {name: shardrec, key: database, optional: true}}
            - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: shardrec, key: ray}}}
          readinessProbe: {httpGet: {path: /readyz, port: 8000}}
          livenessProbe: {httpGet: {path: /healthz, port: 8000}, initialDelaySeconds: 60}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: shardrec}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shardrec-inference}
spec:
  replicas: 2
  selector: {matchLabels: {app: shardrec-inference}}
  template:
    metadata: {labels: {app: shardrec-inference}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      terminationGracePeriodSeconds: 40
      containers:
        - name: inference
          image: shardrec:cpu
          command: [shardrec, serve, --host=0.0.0.0, --role=inference]
          env:
            - {name: SHARDREC_API_KEY, valueFrom: {secretKeyRef: {name: shardrec, key: api}}}
            - name: SHARDREC_EVENTS_KEY
              valueFrom: {secretKeyRef: {name: shardrec, key: events, optional: true}}
            - name: SHARDREC_DATABASE_URL
              valueFrom: {secretKeyRef: {name: shardrec, key: database, optional: true}}
          readinessProbe: {httpGet: {path: /readyz, port: 8000}}
          livenessProbe: {httpGet: {path: /healthz, port: 8000}, initialDelaySeconds: 60}
          volumeMounts: [{name: data, mountPath: /data, readOnly: true}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: shardrec}}]
---
apiVersion: v1
kind: Service
metadata: {name: shardrec-api}
spec: {selector: {app: shardrec-api}, ports: [{port: 8000}]}
---
apiVersion: v1
kind: Service
metadata: {name: shardrec-inference}
spec: {selector: {app: shardrec-inference}, ports: [{port: 8000}]}

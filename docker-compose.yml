# A local cluster: `docker compose up`. See docs/deployment.md.
name: shardrec

x-image: &image
  image: shardrec:cpu
  pull_policy: never  # it is in no registry: `secrets` builds it
  init: true
  restart: unless-stopped

x-ray-environment: &ray-environment
  SHARDREC_HOME: /data/home
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN_PATH: /token/ray

x-database-environment: &database-environment
  SHARDREC_DATABASE_URL: postgresql://shardrec@database/postgres
  SHARDREC_DATABASE_PASSWORD_FILE: /password/database

x-checks: &checks {interval: 5s, timeout: 10s, retries: 6, start_period: 90s}

services:
  secrets:
    <<: *image
    # Only this service builds. Several that build one tag at once get in each other's way.
    build: {context: ., dockerfile: deploy/Dockerfile, args: [TEXT_ENCODER]}
    restart: "no"
    command: [python, -m, service.node, secrets, /token/ray, /keys/admin, /keys/api,
              /keys/events, /password/database]
    volumes: [token:/token, keys:/keys, password:/password]

  database:
    image: postgres:17
    restart: unless-stopped
    environment: {POSTGRES_USER: shardrec, POSTGRES_PASSWORD_FILE: /password/database}
    volumes: [database:/var/lib/postgresql/data, password:/password:ro]
    healthcheck:
      <<: *checks
      # By TCP, because the image's first, temporary server listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shardrec, --dbname=postgres, --quiet]
    depends_on:
      secrets: {condition: service_completed_successfully}

  ray-head:
    <<: *image
    # With no CPUs of its own, the head gets no ranks. Each job's driver runs here.
    command: [python, -m, service.node, ray, --head, --port=6379, --num-cpus=0, --num-gpus=0,
              --dashboard-host=0.0.0.0, --object-store-memory=268435456]
    environment: *ray-environment
    volumes: [data:/data, token:/token:ro]
    shm_size: 1gb
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, service.node, probe, "http://127.0.0.1:8265/api/gcs_healthz"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  ray-worker:
    <<: *image
    command: [python, -m, service.node, ray, --address=ray-head:6379, --object-store-memory=268435456]
    environment: *ray-environment
    volumes: [data:/data, token:/token:ro]
    shm_size: 1gb
    deploy: {replicas: 2}
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, service.node, probe, raylet]
    depends_on:
      ray-head: {condition: service_healthy}

  api:
    <<: *image
    command: [python, -m, service.node, serve, /keys, --host=0.0.0.0, --data-root=/data/files,
              "--ray-address=http://ray-head:8265"]
    environment:
      <<: [*ray-environment, *database-environment]
    volumes: [data:/data, token:/token:ro, keys:/keys:ro, password:/password:ro]
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 40s
    healthcheck: &ready
      <<: *checks
      test: [CMD, python, -m, service.node, probe, "http://127.0.0.1:8000/readyz"]
    depends_on:
      ray-head: {condition: service_healthy}
      database: {condition: service_healthy}

  inference:
    <<: *image
    command: [python, -m, service.node, serve, /keys, --host=0.0.0.0, --role=inference]
    environment:
      <<: *database-environment
      SHARDREC_HOME: /data/home
    volumes: [data:/data:ro, keys:/keys:ro, password:/password:ro]
    ports: ["127.0.0.1:8001:8000"]
    stop_grace_period: 40s
    healthcheck: *ready
    depends_on:
      database: {condition: service_healthy}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: [./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro,
              ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro, keys:/keys:ro]
    ports: ["127.0.0.1:9090:9090"]
    depends_on:
      secrets: {condition: service_completed_successfully}

volumes: {data: {}, token: {}, keys: {}, password: {}, database: {}}

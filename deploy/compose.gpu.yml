# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
services:
  ray-worker:
    image: shardrec:cuda
    build: {context: ., dockerfile: deploy/Dockerfile, args: [VARIANT=cuda, TEXT_ENCODER]}
    shm_size: 8gb
    ulimits: {memlock: -1}  # UVM pins host memory
    deploy:
      # One container holds all of the machine's cards: two would each count them as their own.
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

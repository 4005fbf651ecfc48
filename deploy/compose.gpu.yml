# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
x-cuda: &cuda
  image: shardrec:cuda
  build: {args: {VARIANT: cuda}}

services:
  ray-worker:
    <<: *cuda
    shm_size: 8gb
    ulimits: {memlock: -1}  # UVM pins host memory
    deploy:
      # One container holds all of the machine's cards: two would each count them as their own.
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

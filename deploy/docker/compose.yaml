# Three simulator containers and a trainer. From this folder:
#   export REMOTE_SIM_TOKEN=$(openssl rand -hex 32)
#   docker compose up --build --exit-code-from trainer
services:
  simulator:
    image: ${SIMULATOR_IMAGE:-remote-sim}
    build: &build
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    command: [CartPole-v1, --capacity=4]
    environment: &token
      REMOTE_SIM_TOKEN: ${REMOTE_SIM_TOKEN:?set it to a long random string}
    stop_grace_period: 30s
    restart: on-failure
    deploy:
      replicas: 3

  trainer:
    image: remote-sim-trainer
    build:
      <<: *build
      args:
        EXTRAS: rllib
    entrypoint: [remote-sim, train]
    command: ["dns://simulator:50051", --stop-return=400, --env=connect_timeout_s=60]
    environment: *token
    healthcheck:
      disable: true
    shm_size: 2gb
    stop_grace_period: 60s
    volumes: ["runs:/sim"]
    depends_on: [simulator]

volumes:
  runs:

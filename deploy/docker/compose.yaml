# Three simulator containers and a trainer. From this folder:
#   export REMOTE_SIM_TOKEN=$(openssl rand -hex 32)
#   docker compose build
#   docker compose run --rm trainer
#   docker compose run --rm -T --no-deps --entrypoint tar trainer -cf - runs | tar -xkf -
#   docker compose down
services:
  "simulator":
    image: "${SIMULATOR_IMAGE:-remote-sim:latest}"
    build:
      context: "../.."
      dockerfile: "deploy/docker/Dockerfile"
    environment:
      REMOTE_SIM_TOKEN: &token ${REMOTE_SIM_TOKEN:?set it to a long random string}
      REMOTE_SIM_CAPACITY: "4"
    # Steps take the second port, straight to the workers.
    expose: ["50051", "50053"]
    shm_size: "2147483648"
    stop_grace_period: 30s
    restart: unless-stopped
    deploy:
      replicas: 3
      resources: {}

  "trainer":
    image: "${TRAINER_IMAGE:-remote-sim-trainer:latest}"
    build:
      context: "../.."
      dockerfile: "deploy/docker/Dockerfile"
      args:
        EXTRAS: rllib,k8s,kuberay
    entrypoint: [remote-sim, train]
    # The wait covers a simulator that is slow to start.
    command: ["dns://simulator:50051", --stop-return=400, --env=connect_timeout_s=900]
    environment:
      REMOTE_SIM_TOKEN: *token
    healthcheck:
      disable: true
    shm_size: 2gb
    stop_grace_period: 60s
    volumes: ["runs:/sim"]
    depends_on: ["simulator"]
    deploy:
      resources: {}

volumes:
  "runs":

# Three simulator containers and a trainer. From this folder:
#   export REMOTE_SIM_TOKEN=$(openssl rand -hex 32)
#   docker compose build
#   docker compose run --rm @trainer
#   docker compose run --rm -T --no-deps --entrypoint tar @trainer -cf - runs | tar -xkf -
#   docker compose down
services:
  "@name":
    image: "${SIMULATOR_IMAGE:-@image}"
    build:
      context: @context
      dockerfile: @dockerfile
    environment:
      REMOTE_SIM_TOKEN: &token ${REMOTE_SIM_TOKEN:?set it to a long random string}
      REMOTE_SIM_CAPACITY: "@compose_capacity"
    # Steps take the second port, straight to the workers.
    expose: ["50051", "50053"]
    shm_size: "@memory_bytes"
    stop_grace_period: 30s
    restart: unless-stopped
    deploy:
      replicas: 3
      resources: @compose_resources

  "@trainer":
    image: "${TRAINER_IMAGE:-@trainer_image}"
    build:
      context: @context
      dockerfile: @trainer_dockerfile
      args:
        EXTRAS: rllib,k8s,kuberay
    entrypoint: [remote-sim, train]
    # The wait covers a simulator that is slow to start.
    command: ["dns://@name:50051", @stop, --env=connect_timeout_s=900]
    environment:
      REMOTE_SIM_TOKEN: *token
    healthcheck:
      disable: true
    shm_size: 2gb
    stop_grace_period: 60s
    volumes: ["@volume:/sim"]
    depends_on: ["@name"]
    deploy:
      resources: @compose_trainer_resources

volumes:
  "@volume":

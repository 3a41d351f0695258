# From the top of the checkout:
#   docker build -f deploy/docker/Dockerfile -t remote-sim .
#   docker build -f deploy/docker/Dockerfile -t remote-sim-trainer --build-arg EXTRAS=rllib,k8s .
# The base image needs Python 3.8 or later, with its venv module, and libstdc++.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
ARG EXTRAS=
COPY . /source
RUN python3 -m venv /opt/remote-sim \
 && /opt/remote-sim/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM ${BASE_IMAGE}
# Owned by the user, so that an image built on this one can `pip install` without root.
COPY --from=build --chown=10001:10001 /opt/remote-sim /opt/remote-sim
RUN useradd --uid 10001 --home-dir /sim --create-home sim
USER 10001:10001
WORKDIR /sim
ENV PATH=/opt/remote-sim/bin:$PATH \
    REMOTE_SIM_HOST=0.0.0.0 \
    REMOTE_SIM_HEALTH_PORT=50052
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=8s --start-period=5m CMD ["remote-sim", "health"]
ENTRYPOINT ["remote-sim", "serve"]
CMD ["CartPole-v1"]

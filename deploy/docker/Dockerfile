# From the top of the checkout:
#   docker build -f deploy/docker/Dockerfile -t remote-sim .
#   docker build -f deploy/docker/Dockerfile -t remote-sim-trainer --build-arg EXTRAS=rllib,k8s,kuberay .
# The base image needs Python 3.8 or later, with its venv module, and libstdc++.
# A trainer's needs a Python that Ray runs on.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# Asked as the base's own user, since its packages may lie in a venv or in that user's home.
RUN python3 -c 'import sys; print(*filter(None, sys.path), sep="\n")' > /tmp/base-paths

USER root
# System packages go here, as in:
# RUN apt-get update && apt-get install -y --no-install-recommends libgl1 && rm -rf /var/lib/apt/lists/*

# The venv sees the base's packages, and the folders above them let the new user through.
RUN python3 -m venv /opt/remote-sim \
 && packages=$(/opt/remote-sim/bin/python -c 'import site; print(site.getsitepackages()[0])') \
 && while read -r path; do \
      [ -d "$path" ] && [ "$path" != "$packages" ] || continue; \
      printf 'import site; site.addsitedir("%s")\n' "$path" >> "$packages/base-image.pth"; \
      until [ "$path" = / ]; do \
        find "$path" -prune -type d ! -perm -o+x -exec chmod o+x {} +; \
        path=$(dirname "$path"); \
      done; \
    done < /tmp/base-paths \
 && rm /tmp/base-paths \
 && { grep -q '^[^:]*:[^:]*:10001:' /etc/passwd || echo 'sim:x:10001:10001::/sim:/bin/sh' >> /etc/passwd; } \
 && { grep -q '^[^:]*:[^:]*:10001:' /etc/group || echo 'sim:x:10001:' >> /etc/group; } \
 && install -d -o 10001 -g 10001 -m 775 /sim /runs
ENV PATH=/opt/remote-sim/bin:$PATH

ARG EXTRAS=
# Where a trainer's torch comes from. Empty means pip's usual index, whose build supports GPUs and is gigabytes larger.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY [".", "/opt/remote-sim-source"]
# The user owns the venv, so that an image built on this one can `pip install` without root.
RUN case "$EXTRAS" in *rllib*) \
      [ -z "$TORCH_INDEX" ] || pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" torch || exit; \
      tools=tensorboard;; \
    esac \
 && pip install --no-cache-dir "/opt/remote-sim-source${EXTRAS:+[$EXTRAS]}" ${tools:-} \
 && chown -R 10001:10001 /opt/remote-sim

ENV HOME=/sim
WORKDIR /sim
USER 10001:10001

ENV REMOTE_SIM_HOST=0.0.0.0 \
    REMOTE_SIM_HEALTH_PORT=50052 \
    REMOTE_SIM_DATA_PORT=50053
EXPOSE 50051 50053
HEALTHCHECK --interval=10s --timeout=8s --start-period=15m CMD ["remote-sim", "health"]
ENTRYPOINT ["remote-sim", "serve"]
CMD ["CartPole-v1"]

# From the root of a checkout: podman build -f deploy/containers/agent.Containerfile -t benchfleet-agent .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# NVIDIA's packages bring CUDA's libraries, and the container runtime brings the driver's.
ARG ENGINES="onnxruntime tensorrt cuda-bindings"
WORKDIR /source
COPY protocol protocol
COPY agent agent
RUN python3 -m venv /opt/benchfleet-agent && /opt/benchfleet-agent/bin/pip install --no-cache-dir ./agent ${ENGINES}

FROM ${BASE}
COPY --from=build /opt/benchfleet-agent /opt/benchfleet-agent
RUN useradd --uid 7733 --home-dir /var/lib/benchfleet-agent benchfleet-agent \
    && install -d -o 7733 -m 0700 /var/lib/benchfleet-agent
ENV PATH=/opt/benchfleet-agent/bin:${PATH} BENCHFLEET_HOME=/var/lib/benchfleet-agent
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 7733
VOLUME /var/lib/benchfleet-agent
ENTRYPOINT ["benchfleet-agent"]

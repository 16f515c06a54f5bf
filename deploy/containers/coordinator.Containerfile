# From the root of a checkout: podman build -f deploy/containers/coordinator.Containerfile -t benchfleet .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY protocol protocol
COPY agent agent
COPY coordinator coordinator
RUN python3 -m venv /opt/benchfleet && /opt/benchfleet/bin/pip install --no-cache-dir .

FROM ${BASE}
COPY --from=build /opt/benchfleet /opt/benchfleet
RUN useradd --uid 7733 --home-dir /var/lib/benchfleet benchfleet && install -d -o 7733 -m 0700 /var/lib/benchfleet
ENV PATH=/opt/benchfleet/bin:${PATH} BENCHFLEET_HOME=/var/lib/benchfleet
USER 7733
VOLUME /var/lib/benchfleet
EXPOSE 7733
ENTRYPOINT ["benchfleet"]
CMD ["serve", "--listen", "0.0.0.0:7733"]

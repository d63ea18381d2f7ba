# From the repository's root:  docker build -f docker/Dockerfile --target http|triton .
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:25.10-py3

FROM ${TRITON_IMAGE} AS triton
ARG EXTRAS=tensorrt
COPY pyproject.toml README.md /opt/cosyexport/
COPY src /opt/cosyexport/src
# Triton's Python back end reads strings wrongly under NumPy 2, and sees only the system's packages.
# So leave `normalize` out of EXTRAS. Its packages are installed here: py3langid asks for NumPy 2, but works with 1.26.
RUN python3 -m pip install --no-cache-dir --break-system-packages \
        "/opt/cosyexport[${EXTRAS}]" "numpy==1.26.4" "wetext==0.1.8" \
    && python3 -m pip install --no-cache-dir --break-system-packages --no-deps "py3langid==0.4.0" \
    && useradd --uid 10001 --home-dir /data --create-home cosyexport
COPY --chmod=755 docker/start.sh /usr/local/bin/start-cosyexport
ENV ORT_DISABLE_TELEMETRY=1
USER 10001
VOLUME /data
EXPOSE 8000 8001 8002
HEALTHCHECK --start-period=60m CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
ENTRYPOINT ["start-cosyexport", "triton"]

FROM python:3.12-slim AS http
ARG EXTRAS=tensorrt,normalize
# The fused kernels are compiled when they first run. Debian keeps only its newest versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /opt/cosyexport/
COPY src /opt/cosyexport/src
RUN pip install --no-cache-dir "/opt/cosyexport[serve,${EXTRAS}]" \
    && useradd --uid 10001 --home-dir /data --create-home cosyexport
COPY --chmod=755 docker/start.sh /usr/local/bin/start-cosyexport
ENV ORT_DISABLE_TELEMETRY=1
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=60m CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["start-cosyexport", "http"]

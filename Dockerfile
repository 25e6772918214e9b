# Any Debian-based image whose apt has Python 3.11 to 3.13.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS runtime
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libseccomp2 python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM runtime AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends binutils ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

# For a mirror, or for wheels on disk. Like everything in this stage, they stay out of the image.
ARG PIP_CERT
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# The CPU build goes in first: left to itself, pip picks several gigabytes of CUDA.
ARG TORCH=torch==2.13.0+cpu
# Debian 12's pip fails on PyTorch's index.
# hadolint ignore=DL3013
RUN python3 -m venv /opt/torchkiln \
    && /opt/torchkiln/bin/pip install --no-compile --upgrade pip \
    && { /opt/torchkiln/bin/pip install --no-compile "${TORCH}" \
        || /opt/torchkiln/bin/pip install --no-compile "${TORCH}" --index-url "${TORCH_INDEX}"; }

WORKDIR /src
COPY . .
# For a cluster, EXTRAS=postgres,grpc,ray. PACKAGES is for a file store's driver, such as s3fs.
ARG EXTRAS=postgres,grpc,torchao
ARG PACKAGES=
# hadolint ignore=SC2086
RUN /opt/torchkiln/bin/pip install --no-compile ".[${EXTRAS}]" ${PACKAGES} && sh docker/slim.sh /opt/torchkiln

FROM runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data --shell /usr/sbin/nologin torchkiln \
    && install -d -o torchkiln -g torchkiln -m 700 /data
COPY --from=build /opt/torchkiln /opt/torchkiln
ENV PATH=/opt/torchkiln/bin:/usr/local/bin:/usr/bin:/bin TORCHKILN_HOST=0.0.0.0 TORCHKILN_PORT=8000 TORCHKILN_DATA=/data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', os.environ['TORCHKILN_PORT']); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
STOPSIGNAL SIGTERM
CMD ["torchkiln", "serve"]

# From the repository's root: docker build -f docker/Dockerfile -t recordfeed .
# BASE is any glibc image. Under PYTHON=standard, its `python3` is 3.11 or later and has `venv`.
ARG BASE=python:3.11-slim-bookworm
ARG MICROMAMBA=mambaorg/micromamba:2

FROM ${MICROMAMBA} AS micromamba

FROM ${BASE} AS build
# `free-threaded` takes conda-forge's CPython 3.14 without the GIL. `standard` takes BASE's Python.
ARG PYTHON=free-threaded
COPY --from=micromamba /bin/micromamba /micromamba
RUN case "$PYTHON" in \
    free-threaded) /micromamba create --yes --quiet --prefix /opt/recordfeed \
        --channel conda-forge python-freethreading=3.14 pip ;; \
    standard) python3 -m venv /opt/recordfeed ;; \
    *) echo "PYTHON is free-threaded or standard" >&2; exit 1 ;; \
    esac
# For a build from a mirror, or from a folder of wheels.
ARG PIP_CERT
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ENV PATH=/opt/recordfeed/bin:$PATH PIP_NO_CACHE_DIR=1 RECORDFEED_CACHE_DIR=/opt/recordfeed/kernels
COPY docker/requirements.txt /tmp/
RUN pip install --only-binary :all: --no-deps --requirement /tmp/requirements.txt
COPY . /source
RUN pip install --no-deps /source && pip check && python -m recordfeed_engine.core.warmup

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin recordfeed \
    && install -d /data && install -d -o recordfeed -g recordfeed /state /cache
COPY --from=build /opt/recordfeed /opt/recordfeed
COPY docker/healthcheck.py /opt/recordfeed/
# Numba needs a writable copy of its cache, and /dev/shm is writable under a read-only root.
ENV PATH=/opt/recordfeed/bin:$PATH \
    TMPDIR=/dev/shm \
    RECORDFEED_CACHE_DIR=/opt/recordfeed/kernels \
    RECORDFEED_HOST=0.0.0.0 \
    RECORDFEED_PORT=8000 \
    RECORDFEED_ROOT=/data \
    RECORDFEED_STATE_DIR=/state
USER 10001:10001
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "/opt/recordfeed/healthcheck.py"]
ENTRYPOINT ["recordfeed"]
CMD ["serve"]

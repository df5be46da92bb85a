# docs/deployment.md says how to build and run these images. The targets are cpu and gpu.

# Or another base that has apt and Python 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS environment
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/stanchion
ENV PATH=/opt/stanchion/bin:$PATH PIP_NO_CACHE_DIR=1

FROM environment AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY csrc csrc
COPY src src
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM environment AS cpu
ARG EXTRAS=otel
COPY --from=wheel /wheel /wheel
RUN pip install --only-binary :all: "$(echo /wheel/*.whl)[${EXTRAS}]" \
    && install --directory --mode 1777 /cache
# Some clusters assign their own user id, so any will do: all that is kept goes under /cache.
ENV HOME=/cache HF_HOME=/cache/huggingface USER=stanchion
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
# Process 1 ignores a signal that it has no handler for, and the server has none while it loads.
ENTRYPOINT ["tini", "--", "stanchion", "serve", "--host", "0.0.0.0"]

# PyTorch's wheels bring CUDA's libraries, and the container runtime brings the driver. Triton
# compiles a small launcher in C when it first runs.
FROM cpu AS gpu
USER 0
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/* \
    && HOME=/root pip install --only-binary :all: "$(echo /wheel/*.whl)[gpu,distributed]"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

# The last stage is the default target.
FROM cpu

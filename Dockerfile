# Three images, each a target: router, worker-cpu and worker-cuda.
#   docker build --target router --tag tokenloom-router:0.1.0 .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY constraints.txt .
# torch's CUDA builds require the one Triton that they were made with.
RUN python -m venv /opt/venv && grep -v '^triton==' constraints.txt > /pins.txt

# With no compiler here, the package installs without its kernels.
FROM build AS build-router
COPY . .
RUN pip install --constraint /pins.txt . && pip uninstall --yes pip setuptools

FROM build AS build-worker
RUN apt-get update && apt-get install --yes --no-install-recommends g++

# torch comes before the sources, so that a change to them does not download it again.
FROM build-worker AS build-cpu
ARG TORCH_SOURCE=--index-url=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /pins.txt --no-deps ${TORCH_SOURCE} torch
COPY . .
RUN pip install --constraint /pins.txt ".[worker]" && python -c "import tokenloom_worker.ops.cpu._native"

# torch's default build brings the CUDA libraries, NCCL and Triton. The driver comes from the node.
FROM build-worker AS build-cuda
RUN pip install --constraint /pins.txt torch
COPY . .
RUN pip install --constraint /pins.txt ".[worker]" && python -c "import triton"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home tokenloom \
    && install --directory --owner tokenloom --group tokenloom /cache
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp TOKENLOOM_HOST=0.0.0.0
ENTRYPOINT ["tokenloom"]

FROM runtime AS router
COPY --from=build-router /opt/venv /opt/venv
USER 10001:10001
EXPOSE 50051 8000
CMD ["router"]

# Downloads and converted weights go under XDG_CACHE_HOME. A worker starts only with TOKENLOOM_WORKER_TOKEN,
# TOKENLOOM_TLS_CLIENT_CA or TOKENLOOM_TRUST_NETWORK; see docs/operate/security.md.
FROM runtime AS worker
ENV XDG_CACHE_HOME=/cache
EXPOSE 50061 8001
CMD ["worker"]

FROM worker AS worker-cpu
COPY --from=build-cpu /opt/venv /opt/venv
USER 10001:10001

# Triton compiles its launchers at run time, with a C compiler and the Python headers, and must be able to keep them.
FROM worker AS worker-cuda
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/venv /opt/venv
ENV TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

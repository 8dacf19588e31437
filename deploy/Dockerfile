# Four images, built from the repository's root:
#
#   docker build -f deploy/Dockerfile --target server -t warmkiln-server .
#   docker build -f deploy/Dockerfile --target builder -t warmkiln-builder .
#
# and the same two with `--build-arg DEVICE=cuda`. Build both targets from one checkout at one
# time: an engine's key has the versions of torch and libc, and a digest of warmkiln's code.
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS system
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /data warmkiln
ENV PATH=/opt/warmkiln/bin:$PATH HOME=/data WARMKILN_DATA_DIR=/data/warmkiln

FROM system AS cpu
ENV EXTRAS=service,http,postgres,s3,tracing

# CUDA's libraries come as wheels, and the driver from NVIDIA's container runtime.
FROM system AS cuda
# `inductor-cuda` leaves out TensorRT and ONNX Runtime.
ARG CUDA_EXTRA=cuda
ENV EXTRAS=$CUDA_EXTRA,http,postgres,s3,tracing NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE} AS packages
# For a CPU, give the address of PyTorch's index of CPU wheels: it saves several GB.
ARG TORCH_INDEX_URL=""
# Set it to 1 for upscalers. Their torchvision must come from the same index as torch.
ARG UPSCALE=""
# Set it to 1 for video models. The wheels of their encoder hold x264, which is under the GPL.
ARG VIDEO=""
WORKDIR /source
COPY constraints.txt ./
RUN python -m venv /opt/warmkiln \
    && pip install --no-cache-dir --constraint constraints.txt \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch ${UPSCALE:+torchvision}
COPY pyproject.toml README.md LICENSE ./
COPY clients/python clients/python
COPY protos protos
COPY hosting hosting
COPY cache cache
COPY service service
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS${UPSCALE:+,upscale}${VIDEO:+,video}]"

# It runs the engines that the cache has. It is also the cache service's image.
FROM ${DEVICE} AS server
COPY --from=packages /opt/warmkiln /opt/warmkiln
USER 10001
WORKDIR /data
ENTRYPOINT ["warmkiln"]
CMD ["--help"]

# For `warmkiln precompile`, and for replicas that build the shapes that they meet.
FROM server AS builder
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
USER 10001

# From the repository's root:
#   docker build -f deploy/Dockerfile -t zerod:0.2.0 .
#   docker build -f deploy/Dockerfile -t zerod:0.2.0-cuda --build-arg DEVICE=cuda .
# CUDA's libraries come with LibTorch, and the driver from the host, so one base serves both.

FROM debian:bookworm-slim AS build
ARG DEVICE=cpu
RUN apt-get update \
  && apt-get install -y --no-install-recommends bzip2 ca-certificates curl \
  && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN ZEROD_DEVICE="$DEVICE" /src/deploy/install /opt/zerod

FROM debian:bookworm-slim
RUN apt-get update \
  && apt-get install -y --no-install-recommends ca-certificates tini \
  && rm -rf /var/lib/apt/lists/* \
  && useradd --uid 10001 --create-home zerod \
  && install -d -o zerod -g zerod /state /shared
COPY --from=build /opt/zerod /opt/zerod
ENV PATH=/opt/zerod/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 7070 7071
ENTRYPOINT ["tini", "--", "zerod"]
CMD ["--help"]

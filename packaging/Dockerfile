# From the top of the checkout or of the sdist. See docs/packaging.md.
#   docker build --file packaging/Dockerfile --build-arg PACKAGES="numpy torch" --tag alcoll .
# hadolint global ignore=DL3008,DL3013

FROM rust:1-slim-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libopenmpi-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH
# Frameworks come first. Beside one for CUDA, the build downloads the compiler that suits it.
ARG PACKAGES=numpy
# hadolint ignore=SC2086
RUN python3 -m venv /opt/venv && pip install --no-cache-dir $PACKAGES
COPY . /src
RUN ALCOLL_MPI=on ALCOLL_PORTABLE=on pip install --no-cache-dir /src /src/horovod

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openmpi-bin openssh-client python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 user
COPY --from=build /opt/venv /opt/venv
COPY examples /home/user/examples
ENV PATH=/opt/venv/bin:$PATH
USER 1000
WORKDIR /home/user
CMD ["alcoll", "doctor"]

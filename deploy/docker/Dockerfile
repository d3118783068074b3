# One image for the node, the gateway and the scheduler. Build it from the top of the project:
#   docker build --file deploy/docker/Dockerfile --tag aenvd .
# docs/deploy/docker.md has the capabilities and devices that a node needs.
ARG BASE_IMAGE=debian:13.2-slim
FROM ${BASE_IMAGE}

RUN --mount=source=scripts/setup,target=/source/scripts/setup \
    /source/scripts/setup --packages \
    && apt-get install -y -q --no-install-recommends curl mount tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

RUN --mount=target=/source,rw \
    python3 -m venv /opt/aenvd \
    && /opt/aenvd/bin/pip install --no-cache-dir --quiet '/source[server]' \
    && ln -s /opt/aenvd/bin/aenv* /usr/local/bin/

# The kit is in the image, so a node starts with no network. qemu-tcg leaves Firecracker out.
ARG SETUP_VMM=firecracker
ENV AENV_DEPS_PATH=/opt/aenvd/deps
RUN AENV_VMM=${SETUP_VMM} aenvd setup && chmod -R a+rX ${AENV_DEPS_PATH}

COPY --chmod=755 deploy/docker/entrypoint /usr/local/bin/entrypoint
ENV API_ADDR=0.0.0.0:8000
EXPOSE 8000
VOLUME /var/lib/aenv
HEALTHCHECK --interval=5s --start-period=5m \
    CMD curl --fail --silent --noproxy '*' "http://127.0.0.1:${API_ADDR##*:}/health" || exit 1
# With --pid=host tini is not PID 1, and needs -s to reap orphans.
ENTRYPOINT ["tini", "-s", "--", "entrypoint"]
CMD ["serve"]

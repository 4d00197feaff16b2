# From the repository's root: docker build -f deploy/Dockerfile -t covey .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --release -p covey-aggregator \
    && cp target/release/covey /usr/local/bin/covey

FROM debian:bookworm-slim
# The authorities are for PostgreSQL and S3 over TLS, and curl is for the health check.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 8470 --no-create-home covey \
    && install -d -o covey -g covey -m 700 /var/lib/covey
COPY --from=build /usr/local/bin/covey /usr/local/bin/covey
USER 8470
WORKDIR /var/lib/covey
VOLUME /var/lib/covey
ENV COVEY_DATA_DIR=/var/lib/covey
# The second port speaks plain HTTP even with --tls-cert, and stays inside the container.
ENV COVEY_LISTEN=0.0.0.0:8470 COVEY_METRICS_LISTEN=127.0.0.1:8471 COVEY_LOG_FORMAT=json
EXPOSE 8470
HEALTHCHECK --interval=10s --timeout=3s CMD ["curl", "-fsS", "http://127.0.0.1:8471/readyz"]
ENTRYPOINT ["covey"]
CMD ["serve"]

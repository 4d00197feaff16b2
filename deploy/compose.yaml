# Three nodes behind nginx, with PostgreSQL and an S3 store. docs/deploy.md says how to start it.

name: covey

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: covey
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?}

services:
  node:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    deploy:
      replicas: 3
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_ALLOW_HTTP: "true"
      COVEY_BLOB_URL: s3://covey
      # Only these containers are on the network, so the database does without TLS.
      COVEY_DATABASE_URL: postgres://covey:${POSTGRES_PASSWORD:?}@postgres/covey?sslmode=disable
      COVEY_ADMIN_TOKEN: ${COVEY_ADMIN_TOKEN:?}
      COVEY_JWT_SECRET: ${COVEY_JWT_SECRET:?}
      COVEY_HELPER_TOKEN: ${COVEY_HELPER_TOKEN:-}
      COVEY_ALLOW_ORIGIN: ${COVEY_ALLOW_ORIGIN:-}
      COVEY_TRUSTED_PROXY: &subnet 172.29.84.0/24
    depends_on:
      postgres:
        condition: service_healthy
      s3:
        condition: service_healthy
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Above --stop-timeout, for which a node may go on with its cohorts.
    stop_grace_period: 75s
    restart: unless-stopped

  # For trying a task with `helper.url = "http://helper:8471"`, by `--profile helper`. A helper protects
  # visitors only if another party runs it, which compose.helper.yaml is for.
  helper:
    extends:
      file: compose.helper.yaml
      service: helper
    profiles: [helper]
    ports: !reset []
    volumes: !override ["helper:/var/lib/covey"]
    environment:
      COVEY_TLS_CERT: ""
      COVEY_TLS_KEY: ""

  nginx:
    image: nginx:1.28
    ports: ["${HTTPS_PORT:-443}:443"]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ./covey-listen.conf:/etc/nginx/covey-listen.conf:ro
      - ./tls:/etc/covey/tls:ro
    configs:
      - source: nodes
        target: /etc/nginx/covey-nodes.conf
    depends_on: [node]
    restart: unless-stopped

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: covey
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=covey]
      interval: 5s
      retries: 20
    restart: unless-stopped

  # Its health check makes the bucket. Only its S3 port is open to the other containers.
  s3:
    image: chrislusf/seaweedfs:4.18
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
      -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-keys
    volumes: ["s3:/data"]
    healthcheck:
      test:
        - CMD-SHELL
        - >-
          wget -q -O /dev/null http://127.0.0.1:8333/healthz &&
          { echo s3.bucket.list | weed shell | grep -qw covey ||
          { echo s3.bucket.create -name covey | weed shell; false; }; }
      interval: 5s
      retries: 20
    restart: unless-stopped

configs:
  # Docker's resolver gives each replica's address, so nginx follows `docker compose scale`.
  nodes:
    content: |
      resolver 127.0.0.11 valid=5s;
      server node:8470 resolve;

networks:
  default:
    ipam:
      config:
        - subnet: *subnet

volumes:
  helper:
  postgres:
  s3:

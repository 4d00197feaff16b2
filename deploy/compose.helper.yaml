# A helper on its own, with SQLite and TLS. docs/helper.md says how to start it.

name: covey-helper

services:
  helper:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [helper]
    ports: ["${HTTPS_PORT:-443}:8471"]
    environment:
      COVEY_LISTEN: 0.0.0.0:8471
      COVEY_METRICS_LISTEN: 127.0.0.1:8472
      # The helper does not start without it.
      COVEY_HELPER_TOKEN: ${COVEY_HELPER_TOKEN:-}
      COVEY_MIN_REPORTS: ${COVEY_MIN_REPORTS:-100}
      COVEY_TLS_CERT: /etc/covey/tls/cert.pem
      COVEY_TLS_KEY: /etc/covey/tls/key.pem
    volumes:
      # Never back this volume up: a restored batch could be released twice.
      - helper:/var/lib/covey
      - ./tls:/etc/covey/tls:ro
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8472/readyz"]
      interval: 10s
      timeout: 3s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Memory holds private keys and noise.
    ulimits:
      core: 0
    # Above --stop-timeout, for which the helper may go on with its releases.
    stop_grace_period: 75s
    restart: unless-stopped

volumes:
  helper:

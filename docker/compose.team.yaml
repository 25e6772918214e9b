# The service with PostgreSQL and Prometheus:
#   export TORCHKILN_API_KEY=... POSTGRES_PASSWORD=...
#   docker compose -f docker/compose.team.yaml up
name: torchkiln-team

services:
  torchkiln:
    extends:
      file: compose.yaml
      service: torchkiln
    environment:
      TORCHKILN_API_KEY: ${TORCHKILN_API_KEY:?Prometheus needs to know the key, so choose one}
      TORCHKILN_DATABASE_URL: postgresql://torchkiln@postgres/torchkiln
      # Outside the URL, a password needs no escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: docker.io/library/postgres:17
    environment:
      POSTGRES_USER: torchkiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - records:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, torchkiln]
      interval: 2s
      retries: 30
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    secrets:
      - api_key
    restart: unless-stopped

secrets:
  api_key:
    environment: TORCHKILN_API_KEY

volumes:
  data:
  metrics:
  records:

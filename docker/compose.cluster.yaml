# Two servers, PostgreSQL and a Ray cluster, on one Docker host:
#   export TORCHKILN_API_KEY=... POSTGRES_PASSWORD=... RAY_AUTH_TOKEN=...
#   docker compose -f docker/compose.cluster.yaml up --scale node=2
name: torchkiln-cluster

x-member: &member
  image: torchkiln-ray
  pull_policy: never
  read_only: true
  tmpfs:
    - /tmp
  shm_size: 128m
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true
  pids_limit: 4096
  init: true
  restart: unless-stopped

x-node: &node
  <<: *member
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for the cluster}
    # Jobs' files go to the image's volume, and not to memory.
    TMPDIR: /data
  healthcheck:
    disable: true

x-server: &server
  <<: *member
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for the cluster}
    TORCHKILN_API_KEY: ${TORCHKILN_API_KEY:?both servers need the same key, so choose one}
    TORCHKILN_ALLOW_UNCONFINED: ${TORCHKILN_ALLOW_UNCONFINED:-}
    TORCHKILN_RAY_ADDRESS: head:6379
    TORCHKILN_DATABASE_URL: postgresql://torchkiln@postgres/torchkiln
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    TORCHKILN_FILES_URL: file:///data/files
    TORCHKILN_CACHE_DIR: /data/cache
  volumes:
    - shared:/data
  depends_on:
    head:
      condition: service_started
    postgres:
      condition: service_healthy

services:
  head:
    <<: *node
    # Only one service builds the image: several would race to write the same tag.
    build:
      context: ..
      args:
        EXTRAS: postgres,grpc,torchao,ray
    pull_policy: build
    command: [torchkiln, node, "head:6379", --head, --cores, "0"]

  node:
    <<: *node
    command: [torchkiln, node, "head:6379"]
    depends_on:
      - head

  server-1:
    <<: *server
    command: [torchkiln, serve, --data, /data/server-1]
    ports:
      - 127.0.0.1:8000:8000

  server-2:
    <<: *server
    command: [torchkiln, serve, --data, /data/server-2]
    ports:
      - 127.0.0.1:8001:8000

  postgres:
    extends:
      file: compose.team.yaml
      service: postgres

volumes:
  records:
  shared:

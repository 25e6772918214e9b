# The service alone, on SQLite:  docker compose -f docker/compose.yaml up
# With no TORCHKILN_API_KEY in your environment, it makes a key and prints it.
name: torchkiln

services:
  torchkiln:
    build: ..
    image: torchkiln
    ports:
      - "${TORCHKILN_PUBLISH:-127.0.0.1:8000}:8000"
    environment:
      TORCHKILN_API_KEY: ${TORCHKILN_API_KEY:-}
      TORCHKILN_ALLOW_UNCONFINED: ${TORCHKILN_ALLOW_UNCONFINED:-}
    volumes:
      - data:/data
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    pids_limit: 4096
    init: true
    restart: unless-stopped

volumes:
  data:

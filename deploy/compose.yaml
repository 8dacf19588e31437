# One machine: the cache, the gate, two replicas and Envoy, on 127.0.0.1:50051 and, for HTTP, :8080.
#
#   docker compose -f deploy/compose.yaml up --build
name: warmkiln

x-settings: &settings
  environment:
    WARMKILN_CONFIG: /etc/warmkiln/warmkiln.toml
  volumes:
    - ./kubernetes/base/warmkiln.toml:/etc/warmkiln/warmkiln.toml:ro
    - data:/data # shared, so that the machine holds one copy of each model, and one set of jobs

x-server: &server
  build: {context: .., dockerfile: deploy/Dockerfile, target: server}
  restart: unless-stopped
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9090/readyz")
    interval: 5s
    start_period: 30m

services:
  warmkiln-cache:
    <<: *server
    # No token: only these containers can reach it. Never publish its port like this.
    command: [cache, serve, "--listen=0.0.0.0:50052", "--metrics-listen=0.0.0.0:9090", --insecure]
    volumes:
      - cache:/data

  precompile:
    <<: *settings
    build: {context: .., dockerfile: deploy/Dockerfile, target: builder}
    command: [precompile, --pin]
    depends_on:
      warmkiln-cache: {condition: service_healthy}

  warmkiln-replicas:
    <<: [*server, *settings]
    # Each replica would otherwise take every core.
    command: [serve, "--threads=${THREADS:-2}"]
    deploy: {replicas: 2}
    stop_grace_period: 360s
    depends_on:
      precompile: {condition: service_completed_successfully}

  envoy:
    image: envoyproxy/envoy:v1.40.2
    restart: unless-stopped
    volumes:
      - ./envoy/envoy.yaml:/etc/envoy/envoy.yaml:ro
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8080:8080
    depends_on:
      warmkiln-replicas: {condition: service_healthy}

volumes:
  cache:
  data:

# A coordinator and two workers on one machine. docs/deploying.md has the commands.
name: zerod

x-zerod: &zerod
  image: zerod:0.2.0
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  # The owner of the folders below.
  user: ${ZEROD_USER:?set it to $$(id -u):$$(id -g)}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *zerod
    command: [serve, --credentials=/secrets/coordinator, --state=/state, "--listen=0.0.0.0:7070", "--http=0.0.0.0:7071"]
    ports: ["7070:7070", "7071:7071"]
    volumes:
      - ${ZEROD_HOME:?set it to the folder with secrets, state and shared}/state:/state
      - ${ZEROD_HOME}/secrets/coordinator:/secrets/coordinator:ro
      - ${ZEROD_HOME}/secrets/viewer:/secrets/viewer:ro
    healthcheck:
      test: [CMD, zerod, workers, --credentials=/secrets/viewer, "--coordinator=localhost:7070"]
      interval: 30s
      timeout: 15s

  worker:
    <<: *zerod
    command: [worker, --credentials=/secrets/worker, "--coordinator=coordinator:7070", --root=/shared]
    environment:
      HOME: /tmp
      # Every certificate has this name.
      ZEROD_SERVER_NAME: localhost
    volumes:
      - ${ZEROD_HOME}/shared:/shared
      - ${ZEROD_HOME}/secrets/worker:/secrets/worker:ro
    # NCCL takes 33 MiB for each rank, and a container would have 64 in all.
    shm_size: 2gb
    # To finish a step and save.
    stop_grace_period: 10m
    deploy:
      replicas: 2

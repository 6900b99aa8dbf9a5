# A cluster on one machine: a registry and $NODES nodes, of the image that docker/Dockerfile makes.
# Only the registry is on the outer network, so containers there go through its relay.

x-daemon: &daemon
  image: ${IMAGE:-shuffled}
  environment:
    SHUFFLED_TOKEN: ${SHUFFLED_TOKEN:?set it to a secret such as the output of openssl rand -hex 32}
    SHUFFLED_REGISTRY: registry:7733  # for commands that are run in the container
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  registry:
    <<: *daemon
    command: [serve, --registry-only]
    networks: [inner, outer]
    ports: ["127.0.0.1:${PORT-7733}:7733"]
    volumes: ["journal:/var/lib/shuffled"]

  node:
    <<: *daemon
    command: [serve, --join, "registry:7733", --memory, "${MEMORY:-2GiB}", --grace, "60"]
    stop_grace_period: 70s
    depends_on: [registry]  # so that they are stopped first
    deploy:
      replicas: ${NODES:-4}
    networks: [inner]
    volumes: [/var/lib/shuffled]

networks:
  inner:
    internal: true
  outer: {}

volumes:
  journal: {}

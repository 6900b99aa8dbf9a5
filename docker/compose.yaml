# A cluster on one machine: a registry and $NODES nodes, of the image that docker/Dockerfile makes.
# Only the registry is on the outer network, so containers there go through its relay.

x-daemon: &daemon
  image: ${IMAGE:-shuffled}
  environment: &environment
    SHUFFLED_TOKEN: ${SHUFFLED_TOKEN:?set it to a secret such as the output of openssl rand -hex 32}
    SHUFFLED_REGISTRY: ${REGISTRIES:-registry:7733}  # for commands that are run in the container
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  registry:
    <<: *daemon
    command: [serve, --registry-only, --lease, "120"]  # for all nodes to stop and start again
    environment: &registry
      <<: *environment
      SHUFFLED_JOURNAL: ${JOURNAL:-}
      PGPASSWORD: ${DATABASE_PASSWORD:-}
    networks: [inner, outer]
    ports: ["127.0.0.1:${PORT-7733}:7733"]
    volumes: ["journal:/var/lib/shuffled"]

  node:
    <<: *daemon
    command: [serve, --memory, "${MEMORY:-2GiB}", --grace, "60"]
    environment:
      <<: *environment
      SHUFFLED_JOIN: ${REGISTRIES:-registry:7733}
      SHUFFLED_PERSIST: ${PERSIST:-true}
    stop_grace_period: 70s
    depends_on: [registry]  # so that they are stopped first
    deploy:
      replicas: ${NODES:-4}
    networks: [inner]
    # A container that also mounts `sockets` shares memory with the nodes.
    volumes: [/var/lib/shuffled, "sockets:/run/shuffled"]

  # standby.env turns these two on.
  standby:
    <<: *daemon
    profiles: [standby]
    command: [serve, --registry-only, --lease, "120"]
    environment: *registry
    networks: [inner, outer]
    ports: ["127.0.0.1:${STANDBY_PORT-7734}:7733"]

  database:
    image: ${DATABASE_IMAGE:-postgres:17}
    profiles: [standby]
    environment:
      POSTGRES_USER: shuffled
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:-}
    restart: unless-stopped
    networks: [inner]
    volumes: ["database:/var/lib/postgresql/data"]

networks:
  inner:
    internal: true
  outer: {}

volumes:
  database: {}
  journal: {}
  sockets: {}

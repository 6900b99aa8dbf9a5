# What the benchmark adds to docker/compose.yaml. Its workers are run in these containers.

x-labels: &labels
  shuffled.bench: ${RUN}

services:
  registry:
    user: shuffled
    restart: "no"

  node:
    user: shuffled
    environment:
      SHUFFLED_SOCKET_DIR: /nowhere  # so that the containers share no memory, like hosts
    restart: "no"

  driver:
    image: ${IMAGE}
    user: shuffled
    entrypoint: [sleep, infinity]
    environment:
      SHUFFLED_TOKEN: ${SHUFFLED_TOKEN}
      SHUFFLED_REGISTRY: registry:7733
    healthcheck:
      disable: true
    networks: [outer]

networks:
  inner:
    labels: *labels
  outer:
    internal: true
    labels: *labels

volumes:
  sockets:
    labels: *labels
  journal:
    labels: *labels

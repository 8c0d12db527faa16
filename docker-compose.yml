# Put POSTGRES_PASSWORD and CURVECAST_ADMIN_TOKEN in .env, then `docker compose up --build`.
name: curvecast

x-curvecast: &curvecast
  build: {context: ., target: service}
  init: true
  environment: &environment
    CURVECAST_DATABASE_URL: postgresql://curvecast:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/curvecast
    CURVECAST_BROKER_URL: redis://redis:6379/0
    CURVECAST_ADMIN_TOKEN: ${CURVECAST_ADMIN_TOKEN:?set it in .env}
    # Replicas run on one machine, so they must lease its cores under one name.
    CURVECAST_NODE_NAME: compose
  volumes:
    - data:/data
    - kernels:/kernels

x-after-migration: &after-migration
  migrate:
    condition: service_completed_successfully
  redis:
    condition: service_healthy

services:
  api:
    <<: *curvecast
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    depends_on: *after-migration
    restart: unless-stopped
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 10s
      timeout: 5s
      start_period: 60s

  worker:
    <<: *curvecast
    command: [worker]
    depends_on: *after-migration
    restart: unless-stopped
    # Ranks on one host communicate through shared memory, of which Docker's default is only 64 MB.
    shm_size: 1gb

  # `docker compose --profile mpi up --build --scale worker=0`: a worker whose ranks run on two nodes.
  mpi-worker:
    <<: *curvecast
    profiles: [mpi]
    build: {context: ., target: node}
    command: [worker]
    environment:
      <<: *environment
      CURVECAST_NODE_NAME: cluster
      CURVECAST_MPI_HOSTS: node1,node2
    volumes: &node-volumes [data:/data, kernels:/kernels, ssh:/home/curvecast/.ssh]
    depends_on:
      <<: *after-migration
      node1: {condition: service_started}
      node2: {condition: service_started}
    restart: unless-stopped

  node1: &node
    profiles: [mpi]
    build: {context: ., target: node}
    init: true
    entrypoint: [serve-ranks]
    volumes: *node-volumes
    restart: unless-stopped
    shm_size: 1gb

  node2: *node

  migrate:
    <<: *curvecast
    command: [migrate]
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17.6-bookworm
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: curvecast
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while the image initialises, a temporary server listens only on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, curvecast]
      interval: 5s
      retries: 12

  redis:
    image: redis:7.4.5-bookworm
    user: redis
    restart: unless-stopped
    # SQL holds the jobs, so the queue need not survive a restart.
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
      retries: 12

volumes:
  data:
  kernels:
  postgres:
  ssh:

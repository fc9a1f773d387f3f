# A fleet on one machine. See docs/fleet.md. Its syntax is checked, but it has never been started on a Docker engine.
name: duly-fleet

x-duly: &duly
  build:
    context: ../..
    dockerfile: examples/fleet/Dockerfile
  depends_on:
    postgres: { condition: service_healthy }
    temporal: { condition: service_healthy }

x-settings: &settings
  DULY_APP: shop:agent
  DULY_LEDGER: postgresql://duly@postgres/duly
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?Choose a password for PostgreSQL}

services:
  worker:
    <<: *duly
    command: [worker, --temporal, "temporal:7233"]
    environment:
      <<: *settings
      DULY_MODEL: ${DULY_MODEL:-openai/gpt-6.1-terra}
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
    deploy: { replicas: 3 }
    restart: unless-stopped
    stop_grace_period: 60s # the drain (20 s) and then the lease (30 s), for a write that is still under way

  # The command line, which needs no model's key: docker compose run --rm duly ops
  duly:
    <<: *duly
    environment: *settings
    profiles: [cli]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: duly
      POSTGRES_PASSWORD: *password
    volumes: ["ledger:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, duly]
      interval: 2s
      retries: 30

  # The development server: one process, one file, and no authentication. In production use a cluster or Temporal Cloud.
  temporal:
    image: temporalio/temporal:1.7.0
    command: [server, start-dev, --ip, 0.0.0.0, --db-filename, /home/temporal/temporal.db]
    ports: ["127.0.0.1:8233:8233"] # its web pages
    volumes: ["temporal:/home/temporal"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, --namespace, default]
      interval: 2s
      retries: 30

volumes:
  ledger:
  temporal:

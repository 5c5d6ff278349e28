# Two replicas on PostgreSQL, behind TLS. docs/deployment.md has the steps; the variables come from .env.
name: transom

x-replica: &replica
  build: ../..
  restart: unless-stopped
  environment:
    TRANSOM_CONFIG: /etc/transom/transom.toml
    TRANSOM_STORE: postgresql://transom@postgres/transom
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    TRANSOM_UPSTREAM: ${UPSTREAM_URL:?set the model server in .env}
    TRANSOM_UPSTREAM_API_KEY_ENV: ${UPSTREAM_KEY:+UPSTREAM_KEY}
    UPSTREAM_KEY: ${UPSTREAM_KEY:-}
    ADMIN_KEY: ${ADMIN_KEY:?set it in .env}
  volumes:
    - ./transom.toml:/etc/transom/transom.toml:ro
  depends_on:
    postgres:
      condition: service_healthy
  # Longer than drain_seconds, so that open streams finish.
  stop_grace_period: 130s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  transom-1: *replica
  transom-2: *replica

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: transom
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, transom]
      interval: 2s
      retries: 30

  front:
    image: caddy:2
    restart: unless-stopped
    environment:
      DOMAIN: ${DOMAIN:?set the public name in .env}
      REPLICAS: transom-1:8787 transom-2:8787
    ports: ["80:80", "443:443"]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    depends_on: [transom-1, transom-2]

volumes:
  postgres:
  certificates:

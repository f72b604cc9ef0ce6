# The loans example on PostgreSQL, Temporal's development server and two workers.
# It is untested: see deploying.md.
name: podwall

x-podwall: &podwall
  build:
    context: ..
    dockerfile_inline: |
      FROM python:3.13-slim
      COPY pyproject.toml README.md LICENSE constraints.txt /podwall/
      COPY src /podwall/src
      COPY examples /podwall/examples
      RUN pip install --no-cache-dir -c /podwall/constraints.txt "/podwall[temporal]" \
          && podwall new loans /app
      WORKDIR /data
      ENTRYPOINT ["podwall"]
  environment:
    PODWALL_ENGINE: temporal://temporal:7233/default
    PODWALL_LEDGER: postgresql://podwall@postgres/podwall
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
  volumes:
    - bank:/data # the example's bank is a file, which every worker must see
  depends_on:
    postgres: { condition: service_healthy }
    temporal: { condition: service_healthy }

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: podwall
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    volumes:
      - ledger:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, podwall]
      interval: 2s
      retries: 30

  temporal:
    image: temporalio/temporal
    restart: unless-stopped
    # It keeps its data in memory. After a restart, the workers make their workflows again.
    command: [server, start-dev, --ip, 0.0.0.0]
    ports:
      - 127.0.0.1:8233:8233
    healthcheck:
      test: [CMD, temporal, workflow, count]
      interval: 2s
      retries: 30

  worker:
    <<: *podwall
    command: [worker, "/app/app.py:loan", --drain, "30", --health, "8080", --log-format, json]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      timeout: 5s
    restart: unless-stopped
    stop_grace_period: 45s
    deploy:
      replicas: 2

  podwall:
    <<: *podwall
    profiles: [command]

volumes:
  bank:
  ledger:

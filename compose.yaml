# Voxkin with PostgreSQL. docs/operating.md shows how to create the .env file with the three secrets.
services:
  voxkin:
    build: .
    restart: unless-stopped
    init: true
    ports:
      - 127.0.0.1:8000:8000
    environment:
      VOXKIN_STORE: postgresql://voxkin@postgres/voxkin
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      VOXKIN_API_KEY: ${VOXKIN_API_KEY:?set it in .env}
      VOXKIN_ENCRYPTION_KEY: ${VOXKIN_ENCRYPTION_KEY:?set it in .env}
    volumes:
      - voxkin-data:/data
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s # running requests get 30 s
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: voxkin
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres-data:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that initializes a new volume listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=voxkin]
      interval: 5s
      retries: 12

volumes:
  voxkin-data:
  postgres-data:

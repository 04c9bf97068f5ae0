FROM python:3.11-slim-bookworm AS build
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/voxkin UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY src src
RUN uv sync --frozen --no-dev --no-editable --extra server --extra postgres --extra neural

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home voxkin && install --directory --owner voxkin --mode 700 /data
COPY --from=build /opt/voxkin /opt/voxkin
ENV PATH=/opt/voxkin/bin:$PATH \
    NUMBA_CACHE_DIR=/home/voxkin/.cache/numba \
    XDG_DATA_HOME=/data/share \
    XDG_CONFIG_HOME=/data/config \
    VOXKIN_STORE=/data/voices.db \
    VOXKIN_HOST=0.0.0.0 \
    VOXKIN_PORT=8000
USER 10001
WORKDIR /data
# Compiles the kernels, so that a container on the same kind of CPU starts quickly.
RUN voxkin demo
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=15s --start-period=180s \
    CMD ["python", "-c", "import os, urllib.request; urllib.request.urlopen(f\"http://127.0.0.1:{os.environ['VOXKIN_PORT']}/v1/ready\")"]
ENTRYPOINT ["voxkin"]
CMD ["serve"]

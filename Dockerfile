FROM python:3.11-slim AS build
WORKDIR /src
COPY requirements.lock ./
RUN python3 -m venv /opt/transom && /opt/transom/bin/pip install --no-cache-dir -r requirements.lock
COPY pyproject.toml README.md ./
COPY proxy proxy
RUN /opt/transom/bin/pip install --no-cache-dir --no-deps .

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home transom && install -d -o transom -m 700 /data
COPY --from=build /opt/transom /opt/transom
# The default store is under the state folder, so a config file can still name another.
ENV PATH=/opt/transom/bin:$PATH XDG_STATE_HOME=/data TRANSOM_HOST=0.0.0.0 TRANSOM_PORT=8787
USER 10001
VOLUME /data
EXPOSE 8787
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python3", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TRANSOM_PORT'])); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["transom"]
CMD ["serve"]

# An image that runs the daemon as a plain user. docs/daemon.md shows how to build and run it.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY . /source
RUN python3 -m venv /opt/rpki-supervisor \
 && /opt/rpki-supervisor/bin/pip install --no-cache-dir "/source[http]"

FROM ${BASE}
COPY --from=build /opt/rpki-supervisor /opt/rpki-supervisor
RUN useradd --uid 10323 --user-group --no-log-init --home-dir /var/lib/rpki-supervisor rpki-supervisor \
 && install -d -o 10323 -g 10323 -m 0750 /var/lib/rpki-supervisor
ENV PATH=/opt/rpki-supervisor/bin:$PATH
# A number, so that an orchestrator can tell that it is not root.
USER 10323:10323
WORKDIR /var/lib/rpki-supervisor
VOLUME /var/lib/rpki-supervisor
EXPOSE 3324 8323
ENTRYPOINT ["rpki-supervisor"]
CMD ["serve", "--config", "/etc/rpki-supervisor/config.toml"]

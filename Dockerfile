FROM python:3.11-slim AS build
# '[voice]' adds the real models' libraries.
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/stayline && /opt/stayline/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.11-slim
RUN useradd --create-home --uid 10001 stayline && install -d -o stayline /home/stayline/.cache
COPY --from=build /opt/stayline /opt/stayline
ENV PATH=/opt/stayline/bin:$PATH
USER 10001
WORKDIR /home/stayline
ENTRYPOINT ["stayline"]

FROM python:3.14-slim AS build
ARG EXTRAS=""
# Keep the uv version equal to the one in ./dev.
RUN pip install --no-cache-dir --only-binary :all: uv==0.14.1
COPY . /source
WORKDIR /source
# nkeys publishes no wheel, but it is pure Python and needs no compiler.
RUN uv venv --no-project --no-python-downloads --python 3.14 /opt/tokenbus \
 && uv pip install --python /opt/tokenbus --no-cache --compile-bytecode --constraint constraints.txt \
    --only-binary :all: --no-binary nkeys --no-binary tokenbus ".${EXTRAS}"

FROM python:3.14-slim
RUN useradd --create-home --uid 10001 tokenbus && install -d -o tokenbus /home/tokenbus/.cache
COPY --from=build /opt/tokenbus /opt/tokenbus
ENV PATH=/opt/tokenbus/bin:$PATH
USER tokenbus
ENTRYPOINT ["tokenbus"]

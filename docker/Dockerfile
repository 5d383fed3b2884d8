# Build from the project's root: docker build -f docker/Dockerfile -t shardpipe .
# The image runs as user 1000 in /data.

# The full image has the C compiler that builds the kernels.
FROM python:3.12 AS build

# Most of the image is PyPI's torch with its CUDA libraries. For a small image without them:
#   --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX=https://pypi.org/simple
# --build-arg EXTRAS="[ray,text]" adds extras, which the README lists.
ARG EXTRAS=""

ENV PATH=/opt/venv/bin:$PATH
# A layer of its own, so that a change to the source does not download torch again.
RUN python -m venv /opt/venv \
    && pip install --no-cache-dir --index-url "$TORCH_INDEX" "torch>=2.11" "torchaudio>=2.11"
WORKDIR /source
COPY pyproject.toml setup.py README.md LICENSE ./
COPY src src
# The versions are those of pyproject.toml.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".$EXTRAS"

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 1000 shardpipe && install -d -o shardpipe -g shardpipe /data
USER 1000
WORKDIR /data
CMD ["shardpipe", "--help"]

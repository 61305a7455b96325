# vLLM's image with kvoffload, for the engine and the service alike. From the repository's root:
#   docker build --file deploy/Dockerfile --tag REGISTRY/kvoffload:0.2.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

ARG EXTRAS=s3,azure,gcs,valkey,encryption,parquet,warm
USER 0
# Bytecode is compiled now, since a read-only root cannot keep it later. The check fails if the C routines did not build.
RUN --mount=type=bind,target=/source \
    uv pip install --system --no-cache --compile-bytecode "/source[${EXTRAS}]" \
    && python3 /source/deploy/check_wheel.py \
    && install -d -o 2000 -g 0 -m 2770 /var/cache/kv

ENV KVOFFLOAD_STORE=/var/cache/kv HOME=/home/vllm
# The user that vLLM's image has for this purpose. The entry point is still `vllm serve`.
USER 2000:0

# The operator. Build it from the repository root: docker build -f operator/Dockerfile .
# BASE is any image with Python 3.11 or later. PIP_SOURCES takes pip's options for a mirror or a folder of wheels.
ARG BASE=docker.io/library/python:3.11-slim-bookworm
FROM ${BASE}
ARG PIP_SOURCES=""
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

# The root file system is read-only in a pod, so all bytecode is compiled now.
COPY operator/requirements.txt /opt/requirements.txt
RUN python3 -m venv /opt/venv \
    && python -m compileall -qq -x 'site-packages|/test' "$(python -c 'import os; print(os.path.dirname(os.__file__))')" \
    && pip install ${PIP_SOURCES} --no-deps -r /opt/requirements.txt

COPY pyproject.toml LICENSE /src/
COPY crds/finetune_api /src/crds/finetune_api
COPY operator/finetune_operator /src/operator/finetune_operator
RUN touch /src/README.md && pip install --no-index --no-deps --no-build-isolation /src

ENV HOME=/tmp
USER 65532:65532
ENTRYPOINT ["python", "-m", "finetune_operator"]

# One image for the drivers, Dask, Prefect and MLflow. From the repository's root:
#     docker build --file infra/Dockerfile --tag fedloom .
FROM python:3.11-slim

# The versions that the tests ran with. For GPUs, give the index of your CUDA version.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /opt/fedloom/
RUN pip install --no-cache-dir --constraint /opt/fedloom/constraints.txt --no-deps --index-url "${TORCH_INDEX}" torch

COPY . /opt/fedloom
RUN pip install --no-cache-dir --constraint /opt/fedloom/constraints.txt "/opt/fedloom[auth,hf,postgres]" \
    && useradd --create-home --uid 1000 fedloom \
    && install --directory --owner fedloom --mode 700 /data /keys

# Dask's own malloc settings hand memory back after every step, which slows training.
ENV FEDLOOM_HOME=/data \
    MALLOC_TRIM_THRESHOLD_=1073741824 \
    MALLOC_MMAP_THRESHOLD_=33554432 \
    PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/fedloom
CMD ["fedloom", "--help"]

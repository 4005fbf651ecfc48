FROM python:3.11-slim
# cpu or cuda. The CUDA libraries come as wheels, so the host needs only its driver.
ARG VARIANT=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
COPY requirements /tmp/requirements
RUN python /tmp/requirements/install.py ${VARIANT}

COPY . /src
RUN pip install --no-deps /src && rm -r /src \
    && useradd --create-home --uid 1000 shardrec \
    && install -d -o shardrec /data /token /keys /password

USER 1000
WORKDIR /home/shardrec
ENV SHARDREC_HOME=/data/home
EXPOSE 8000
CMD ["shardrec", "serve", "--host=0.0.0.0", "--data-root=/data/files"]

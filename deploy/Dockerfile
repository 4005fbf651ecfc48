FROM python:3.11-slim
# cpu or cuda. The CUDA libraries come as wheels, so the host needs only its driver.
ARG VARIANT=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

# On CUDA, torch hands some matrix products to Triton, which compiles C as it runs.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
        $(if [ "${VARIANT}" = cuda ]; then echo gcc libc6-dev; fi) \
    && rm -rf /var/lib/apt/lists/*
COPY requirements /tmp/requirements
RUN python /tmp/requirements/install.py ${VARIANT}

# The hub name of a text feature's `encoder`. The image then holds that model and its libraries.
ARG TEXT_ENCODER=
ENV HF_HOME=/opt/encoders
RUN useradd --create-home --uid 1000 shardrec \
    && install -d -o shardrec /data /token /keys /password ${HF_HOME} \
    && if [ -n "${TEXT_ENCODER}" ]; then \
        pip install --no-deps -r /tmp/requirements/text.txt \
        && python -c 'import sys, sentence_transformers as s; s.SentenceTransformer(sys.argv[1])' "${TEXT_ENCODER}" \
        && chown -R shardrec ${HF_HOME}; \
    fi

COPY . /src
RUN pip install --no-deps /src && rm -r /src

USER 1000
WORKDIR /home/shardrec
ENV SHARDREC_HOME=/data/home
EXPOSE 8000
CMD ["shardrec", "serve", "--host=0.0.0.0", "--data-root=/data/files"]

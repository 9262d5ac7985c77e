# Ready for Binder: a pinned base, a user with uid 1000, and the same pins as `make`.
FROM python:3.14.8-slim-bookworm

ARG NB_USER=reader
ARG NB_UID=1000
ENV HOME=/home/${NB_USER}
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 make && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid "${NB_UID}" "${NB_USER}"

COPY --chown=${NB_UID} . ${HOME}/aegislib
USER ${NB_USER}
WORKDIR ${HOME}/aegislib
RUN PIP_NO_CACHE_DIR=1 make .venv/lab-installed
ENV PATH=${HOME}/aegislib/.venv/bin:${PATH}

EXPOSE 8888
CMD ["jupyter", "lab", "--ip=0.0.0.0", "--no-browser"]

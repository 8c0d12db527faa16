FROM python:3.14-slim-bookworm AS build
RUN pip install --no-cache-dir uv==0.14.1
ENV UV_PROJECT_ENVIRONMENT=/opt/curvecast UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY .python-version pyproject.toml uv.lock ./
RUN uv sync --locked --no-default-groups --no-install-project
# src/curvecast has symlinks to five top-level packages, so src alone is not enough.
COPY . .
RUN uv sync --locked --no-default-groups --no-editable

FROM python:3.14-slim-bookworm AS base
# LightGBM needs the system's OpenMP library.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 curvecast \
    && install --directory --owner curvecast /data /kernels
COPY --from=build /opt/curvecast /opt/curvecast
ENV PATH=/opt/curvecast/bin:$PATH CURVECAST_DATA_DIR=/data NUMBA_CACHE_DIR=/kernels
USER curvecast
WORKDIR /home/curvecast
ENTRYPOINT ["curvecast"]
CMD ["serve", "--host", "0.0.0.0"]

# A host for MPI ranks, and the worker that starts them there over ssh.
FROM base AS node
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && install --directory --owner curvecast --mode 700 /home/curvecast/.ssh \
    && usermod --password '*' curvecast
COPY --chmod=755 deploy/serve-ranks /usr/local/bin/
USER curvecast

FROM base AS service

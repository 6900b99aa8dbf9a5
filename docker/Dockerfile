# From the repository's root: docker build --file docker/Dockerfile --tag shuffled .

# Any image with a shell, Python 3.11 or later, and pip. docker/make-base makes one.
ARG BASE=python:3.13-slim
# Where shuffled is built: the same Python with its headers. A C compiler is optional.
ARG BUILDER=$BASE

FROM $BUILDER AS build
# A folder of the build context to install from, in place of a package index.
ARG WHEELS
COPY . /source
RUN python3 -m venv --without-pip /opt/shuffled \
    && python3 -m pip --python /opt/shuffled/bin/python install --no-cache-dir \
        ${WHEELS:+--no-index --find-links "/source/$WHEELS"} '/source[postgres]'

FROM $BASE
RUN echo 'shuffled:x:7733:7733::/var/lib/shuffled:/bin/false' >> /etc/passwd \
    && echo 'shuffled:x:7733:' >> /etc/group \
    && install -d -o 7733 -g 7733 -m 700 /var/lib/shuffled \
    && install -d -o 7733 -g 7733 -m 755 /run/shuffled
ENV PATH=/opt/shuffled/bin:$PATH SHUFFLED_LISTEN=0.0.0.0:7733 SHUFFLED_DIR=/var/lib/shuffled
# By number, so that Kubernetes can tell that it is not root.
USER 7733:7733
EXPOSE 7733
# Not /readyz: a node that is restarted because its registry is away would lose its data.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s --retries=6 CMD python -I -S -c \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', ${SHUFFLED_LISTEN##*:}); \
c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"
# With no shell in between, SIGTERM reaches the node, which drains or persists its data.
ENTRYPOINT ["shuffled"]
CMD ["serve"]
COPY --from=build /opt/shuffled /opt/shuffled

# The benchmark's own layers. The label is inherited by every image and container that is made from
# this one, intermediate ones too, which is how the clean-up finds them.
ARG BASE
FROM $BASE
ARG RUN
LABEL shuffled.bench=$RUN
USER root
RUN command -v tc || (apt-get update -qq && apt-get install -y -qq --no-install-recommends iproute2)
COPY bench /opt/bench/bench

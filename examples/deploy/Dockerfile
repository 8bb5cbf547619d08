# Build it in the unpacked tarball: docker build -f share/doc/stackweave/examples/deploy/Dockerfile -t stackweave:0.1.0 .
FROM debian:stable-slim
COPY bin/stackweave /usr/bin/stackweave
ENTRYPOINT ["stackweave"]

# Built in the directory that the tarball unpacks to: docker build -f share/zarpa/Dockerfile .
# The base has CA certificates, and git for builds.
ARG BASE=buildpack-deps:bookworm-scm
FROM $BASE
COPY bin/zctl /usr/local/bin/zctl
VOLUME /var/lib/zarpa
EXPOSE 80 443 443/udp 7443 51820/udp
ENTRYPOINT ["/usr/local/bin/zctl"]
CMD ["serve"]

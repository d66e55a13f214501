# Holds each pod's namespaces in the namespace cluster, which cannot pull the usual pause image.
FROM scratch
COPY busybox /busybox
USER 65535
ENTRYPOINT ["/busybox", "sleep", "2147483647"]

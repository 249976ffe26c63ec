FROM busybox:1-musl AS busybox

# For its psql.
FROM postgres:17
COPY --from=busybox /bin/busybox /usr/local/bin/busybox
COPY app /app
USER nobody
ENTRYPOINT ["busybox", "httpd", "-f", "-p", "8080", "-h", "/app/www"]

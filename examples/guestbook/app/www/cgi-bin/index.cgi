#!/bin/sh
# A POST signs the book with its body. Any request gets the latest entries.
set -eu

if [ "$REQUEST_METHOD" = POST ]; then
    echo "insert into entries (words) values (:'words')" | psql -q -v ON_ERROR_STOP=1 -v words="$(head -c 500 <&3)"
fi 3<&0
entries=$(psql -At -c 'select words from entries order by made desc limit 50')
printf 'Content-Type: text/plain; charset=utf-8\r\n\r\nGuestbook\n%s\n' "$entries"

"""Goes through a handover as far as the old process's release, and then dies. The bytes are those of handover.proto."""

import socket
import sys

HELLO, SERVING, RELEASED, OFFER = b"\x08\x01", b"\x20\x01", b"\x28\x01", b"\x1a"

channel = socket.socket(fileno=0)
channel.setblocking(True)
channel.send(HELLO)
while (word := channel.recv(4096)) not in (RELEASED, b""):
    if word.startswith(OFFER):
        channel.send(SERVING)
sys.exit(9)

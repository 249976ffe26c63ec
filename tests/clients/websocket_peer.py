"""Both ends of a WebSocket, by websockets: `serve` prints its port; `check TARGET [CA]` talks to it."""

import ssl
import sys

from websockets.exceptions import ConnectionClosed
from websockets.sync import client, server

PATIENCE = 30


def echo(socket):
    socket.send("hello")
    for message in socket:
        if message == "close":
            socket.close(4000, "as asked")
        else:
            socket.send(message)


def serve():
    with server.serve(echo, "127.0.0.1", 0, subprotocols=["chat"], max_size=None) as listening:
        print(listening.socket.getsockname()[1], flush=True)
        listening.serve_forever()


def check(target, ca=None):
    url, context = (f"wss://{target}", ssl.create_default_context(cafile=ca)) if ca else (f"ws://{target}", None)
    with client.connect(url, ssl=context, subprotocols=["chat"], max_size=None) as socket:
        assert socket.subprotocol == "chat"
        assert socket.recv(PATIENCE) == "hello"
        for message in ["tëxt", b"", bytes(range(256)) * 20_000]:
            socket.send(message)
            assert socket.recv(PATIENCE) == message
        assert socket.ping().wait(PATIENCE)
        socket.send("close")
        try:
            socket.recv(PATIENCE)
        except ConnectionClosed as closed:
            assert (closed.rcvd.code, closed.rcvd.reason) == (4000, "as asked")
            print("passed")


if __name__ == "__main__":
    {"serve": serve, "check": check}[sys.argv[1]](*sys.argv[2:])

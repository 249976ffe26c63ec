"""Sends requests through the edge with aioquic. Usage: http3_peer.py PORT CA_FILE"""

import asyncio
import sys

from aioquic.asyncio import QuicConnectionProtocol, connect
from aioquic.h3.connection import H3_ALPN, H3Connection
from aioquic.h3.events import DataReceived, HeadersReceived
from aioquic.quic.configuration import QuicConfiguration


class Client(QuicConnectionProtocol):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.http = H3Connection(self._quic)
        self.events = {}

    def quic_event_received(self, quic_event):
        for event in self.http.handle_event(quic_event):
            self.events[event.stream_id].put_nowait(event)

    async def fetch(self, method, body):
        stream = self._quic.get_next_available_stream_id()
        self.events[stream] = asyncio.Queue()
        target = [(b":scheme", b"https"), (b":authority", b"localhost"), (b":path", b"/")]
        self.http.send_headers(stream, [(b":method", method), *target], end_stream=not body)
        if body:
            self.http.send_data(stream, body, end_stream=True)
        self.transmit()
        status, echoed = None, b""
        while True:
            event = await self.events[stream].get()
            if isinstance(event, HeadersReceived):
                status = dict(event.headers)[b":status"]
            elif isinstance(event, DataReceived):
                echoed += event.data
            if event.stream_ended:
                return status, echoed


async def check(port, ca):
    configuration = QuicConfiguration(alpn_protocols=H3_ALPN, server_name="localhost")
    configuration.load_verify_locations(ca)
    async with connect("127.0.0.1", port, configuration=configuration, create_protocol=Client) as client:
        requests = [(b"GET", b""), (b"POST", b"0123456789" * 100_000)] + [(b"PUT", b"%d" % n) for n in range(200)]
        answers = await asyncio.gather(*(client.fetch(*request) for request in requests))
        assert answers == [(b"200", body) for _, body in requests]
    print("passed")


asyncio.run(check(int(sys.argv[1]), sys.argv[2]))

"""Both ends of gRPC, by grpcio: `serve` prints its port; `check TARGET [CA]` calls it."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

PATIENCE = 30


def serve():
    ended = queue.Queue()

    def unary(request, context):
        context.send_initial_metadata([("seen", dict(context.invocation_metadata()).get("sent", ""))])
        context.set_trailing_metadata([("blob-bin", b"\x00\xff")])
        return request

    def refuse(request, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing: ü")

    def count(request, context):
        yield from (str(number).encode() for number in range(int(request)))
        context.abort(grpc.StatusCode.OUT_OF_RANGE, "that was all")

    def hang(request, context):
        over = queue.Queue()
        context.add_callback(lambda: (over.put(None), ended.put(request)))
        yield b"hanging"
        over.get()

    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Refuse": grpc.unary_unary_rpc_method_handler(refuse),
        "Count": grpc.unary_stream_rpc_method_handler(count),
        "Join": grpc.stream_unary_rpc_method_handler(lambda requests, _: b"".join(requests)),
        "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        "Hang": grpc.unary_stream_rpc_method_handler(hang),
        "Ended": grpc.unary_unary_rpc_method_handler(lambda *_: ended.get(timeout=PATIENCE)),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


def failure(work):
    try:
        work()
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError("the call succeeded")


def check(target, ca=None):
    if ca:
        channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(Path(ca).read_bytes()))
    else:
        channel = grpc.insecure_channel(target)

    large = bytes(range(256)) * 8192
    reply, call = channel.unary_unary("/test/Unary").with_call(large, metadata=[("sent", "yes")])
    assert reply == large
    assert dict(call.initial_metadata())["seen"] == "yes"
    assert dict(call.trailing_metadata())["blob-bin"] == b"\x00\xff"

    # A reply of trailers alone.
    refused = failure(lambda: channel.unary_unary("/test/Refuse")(b""))
    assert refused == (grpc.StatusCode.NOT_FOUND, "no such thing: ü")
    assert failure(lambda: channel.unary_unary("/test/Absent")(b""))[0] == grpc.StatusCode.UNIMPLEMENTED

    counting = channel.unary_stream("/test/Count")(b"500")
    assert [next(counting) for _ in range(500)] == [str(number).encode() for number in range(500)]
    assert failure(lambda: next(counting)) == (grpc.StatusCode.OUT_OF_RANGE, "that was all")

    assert channel.stream_unary("/test/Join")(iter([b"a", b"", b"c"] * 200)) == b"ac" * 200

    # Each message is sent only once the last has come back.
    outgoing = queue.Queue()
    echoes = channel.stream_stream("/test/Echo")(iter(outgoing.get, None))
    for number in range(50):
        outgoing.put(str(number).encode())
        assert next(echoes) == str(number).encode()
    outgoing.put(None)
    assert list(echoes) == []

    ended = channel.unary_unary("/test/Ended")
    cancelled = channel.unary_stream("/test/Hang")(b"cancelled")
    assert next(cancelled) == b"hanging"
    cancelled.cancel()
    assert ended(b"") == b"cancelled"

    late = channel.unary_stream("/test/Hang")(b"late", timeout=2)
    assert failure(lambda: list(late))[0] == grpc.StatusCode.DEADLINE_EXCEEDED
    assert ended(b"") == b"late"
    print("passed")


if __name__ == "__main__":
    {"serve": serve, "check": check}[sys.argv[1]](*sys.argv[2:])

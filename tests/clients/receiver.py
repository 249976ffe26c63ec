"""Takes notices by webhook and by SMTP on loopback. It prints its two ports, and then a JSON line for each notice.

A request to /signed must verify under the secret in the file that is its argument. /flaky fails twice first.
"""

import asyncio
import email
import email.policy
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from aiosmtpd.smtp import SMTP
from standardwebhooks import Webhook

lock = threading.Lock()
failures = [503, 500]


def tell(notice):
    with lock:
        print(json.dumps(notice), flush=True)


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status = failures.pop() if self.path == "/flaky" and failures else 204
        if self.path == "/signed":
            Webhook(Path(sys.argv[1]).read_text().strip()).verify(body, dict(self.headers))
        if status == 204:
            tell({"to": self.path[1:], **json.loads(body)})
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


class Mail:
    async def handle_DATA(self, _server, _session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        tell({"to": envelope.rcpt_tos[0], "subject": message["subject"], "text": message.get_content()})
        return "250 OK"


async def main():
    hooks = ThreadingHTTPServer(("127.0.0.1", 0), Hook)
    threading.Thread(target=hooks.serve_forever, daemon=True).start()
    mail = await asyncio.get_running_loop().create_server(lambda: SMTP(Mail(), hostname="localhost"), "127.0.0.1", 0)
    tell([hooks.server_port, mail.sockets[0].getsockname()[1]])
    await mail.serve_forever()


asyncio.run(main())

"""Plays GitHub for the repository acme/shop: its API, and git over HTTP. It prints its port, and then a JSON line for each status.

Its arguments are an address, the directory of the repository, and the public key of an App. Nothing is given without the
token "personal", or the one that this App gets.
"""

import base64
import json
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

ADDRESS, DIRECTORY, APP_KEY = sys.argv[1:]
TOKENS = ["personal", "installed"]


def check_app(proof):
    signed, signature = proof.rsplit(".", 1)
    key = serialization.load_pem_public_key(Path(APP_KEY).read_bytes())
    key.verify(base64.urlsafe_b64decode(signature + "=="), signed.encode(), padding.PKCS1v15(), hashes.SHA256())
    header, claims = (json.loads(base64.urlsafe_b64decode(part + "==")) for part in signed.split("."))
    assert header["alg"] == "RS256" and claims["iss"] == "77"
    assert claims["iat"] <= time.time() < claims["exp"] <= time.time() + 600


class GitHub(BaseHTTPRequestHandler):
    def answer(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        path, _, query = self.path.partition("?")
        if scheme == "Basic":
            token = base64.b64decode(token).decode().removeprefix("x-access-token:")
        if path in ["/api/repos/acme/shop/installation", "/api/app/installations/5/access_tokens"]:
            check_app(token)
            assert self.command == "GET" or json.loads(body)["repositories"] == ["shop"]
            self.answer(200, b'{"id": 5}' if self.command == "GET" else b'{"token": "installed"}')
        elif token not in TOKENS:
            self.answer(404, b"{}")
        elif path.startswith("/api/repos/acme/shop/statuses/") and self.command == "POST":
            status = json.loads(body)
            assert status["state"] in ["pending", "success", "failure", "error"] and len(status["description"]) <= 140
            sys.stdout.write(json.dumps({"commit": path.rsplit("/", 1)[1], "token": token, **status}) + "\n")
            sys.stdout.flush()
            self.answer(201, b"{}")
        else:
            self.serve_git(path.removeprefix("/acme/shop.git"), query, body)

    do_POST = do_GET

    def serve_git(self, path, query, body):
        variables = {
            "GIT_PROJECT_ROOT": DIRECTORY,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("git-protocol", ""),
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
        }
        said = subprocess.run(["git", "http-backend"], input=body, env=variables, capture_output=True, check=True)
        head, _, content = said.stdout.partition(b"\r\n\r\n")
        self.answer(200, content, head.decode().split("Content-Type: ")[1].split("\r")[0])

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer((ADDRESS, 0), GitHub)
print(server.server_port, flush=True)
server.serve_forever()

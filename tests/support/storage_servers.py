"""Two small servers: a fake Azure Files, and a proxy that splits listings into small pages."""

import base64
import hmac
import http.client
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from support.storage import ACCOUNT, FILES_PORT, KEY

PAGE = 7


class Handler(BaseHTTPRequestHandler):
    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Shares(Handler):
    """Azure Files' List Directories and Files, with Shared Key authorization."""

    def do_GET(self):
        share, _, folder = unquote(urlsplit(self.path).path).split("/", 2)[2].partition("/")
        root = Path(sys.argv[2], share)
        if self.headers["Authorization"] != f"SharedKey {ACCOUNT}:{self._signature()}":
            self._refuse(403, "AuthenticationFailed", "Server failed to authenticate the request.")
        elif not (root / folder).is_dir():
            code = "ResourceNotFound" if root.is_dir() else "ShareNotFound"
            self._refuse(404, code, "The specified resource does not exist.")
        else:
            self._list(share, folder, sorted((root / folder).iterdir()))

    def _list(self, share, folder, paths):
        start = int(self.query.get("marker") or 0)
        end = start + min(PAGE, int(self.query.get("maxresults", PAGE)))
        entries = "".join(
            f"<Directory><Name>{escape(path.name)}</Name><Properties/></Directory>"
            if path.is_dir()
            else f"<File><Name>{escape(path.name)}</Name>"
            "<Properties><Content-Length>0</Content-Length></Properties></File>"
            for path in paths[start:end]
        )
        body = (
            f'<EnumerationResults ServiceEndpoint="http://{self.headers["Host"]}/" '
            f'ShareName="{share}" DirectoryPath="{escape(folder)}"><Entries>{entries}</Entries>'
            f"<NextMarker>{end if end < len(paths) else ''}</NextMarker></EnumerationResults>"
        )
        self.answer(200, {"Content-Type": "application/xml"}, body.encode())

    def _refuse(self, status, code, message):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        self.answer(status, {"Content-Type": "application/xml", "x-ms-error-code": code}, body)

    def _signature(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        lines = [
            "GET",
            *[""] * 11,  # The standard headers that are signed, none of which a listing has.
            *(f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")),
            f"/{ACCOUNT}{urlsplit(self.path).path}",
            *(f"{name}:{value}" for name, value in sorted(self.query.items())),
        ]
        digest = hmac.digest(base64.b64decode(KEY), "\n".join(lines).encode(), "sha256")
        return base64.b64encode(digest).decode()


class Pages(Handler):
    """Asks Azurite and moto for small pages. The GCS emulator has none, so they are cut here."""

    def do_GET(self):
        path, query = self.path, self.query
        if query.get("comp") == "list" and "maxresults" not in query:
            path += f"&maxresults={PAGE}"
        elif "list-type" in query and "max-keys" not in query:
            path += f"&max-keys={PAGE}"
        upstream = http.client.HTTPConnection("127.0.0.1", int(sys.argv[2]))
        upstream.request(self.command, path, headers=dict(self.headers))
        response = upstream.getresponse()
        body = response.read()
        if urlsplit(path).path.endswith("/o") and response.status == 200:
            listing, start = json.loads(body), int(query.get("pageToken", 0))
            if start + PAGE < len(listing["items"]):
                listing["nextPageToken"] = str(start + PAGE)
            listing["items"] = listing["items"][start : start + PAGE]
            body = json.dumps(listing).encode()
        self.answer(response.status, response.headers, body)

    do_HEAD = do_GET


if __name__ == "__main__":
    port, handler = (
        (FILES_PORT, Shares) if sys.argv[1] == "shares" else (int(sys.argv[2]) + 1, Pages)
    )
    ThreadingHTTPServer(("127.0.0.1", port), handler).serve_forever()

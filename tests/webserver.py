"""A folder served on loopback: a static site with ranges, and a mock of Google's and Azure's stores."""

import contextlib
import re
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class WebServer(ThreadingHTTPServer):
    """Serves `folder` until the block ends. Its subfolders are the buckets."""

    request_queue_size = 128

    def __init__(self, folder, handler=None):
        super().__init__(("127.0.0.1", 0), handler or _Handler)
        self.folder = folder
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # connections are broken on purpose


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def file(self):
        return self.file_at(self.path)

    def file_at(self, url):
        return self.server.folder / unquote(urlsplit(url).path).strip("/")

    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        if "list-type" in query or "comp" in query:
            return self.answer(200, self.listing(query).encode())
        if not self.file.is_file():
            return self.answer(404)
        data, headers = self.file.read_bytes(), self.version()
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return self.answer(200, data, headers)
        start, stop = int(match[1]), min(int(match[2]) + 1, len(data))
        if start >= stop:
            return self.answer(416)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.answer(206, data[start:stop], headers)

    do_HEAD = do_GET

    def do_PUT(self):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if source := self.headers["x-goog-copy-source"] or self.headers["x-ms-copy-source"]:
            data = self.file_at(source).read_bytes()
        self.file.write_bytes(data)
        self.answer(201, headers=self.version())

    def do_POST(self):
        """Delete as Azure does, in a batch."""
        asked, body = self.rfile.read(int(self.headers["Content-Length"])).decode(), ""
        for number, target in enumerate(re.findall(r"^DELETE (\S+)", asked, re.M)):
            if self.file_at(target).is_file():
                self.file_at(target).unlink()
            body += f"--b\r\nContent-ID: {number}\r\n\r\nHTTP/1.1 202 Accepted\r\n\r\n\r\n"
        self.answer(202, f"{body}--b--".encode(), {"Content-Type": "multipart/mixed; boundary=b"})

    def do_DELETE(self):
        if found := self.file.is_file():
            self.file.unlink()
        self.answer(202 if found else 404)

    def listing(self, query):
        folder, entries = self.file / query.get("prefix", ""), ""
        found = folder.glob("*" if "delimiter" in query else "**/*")
        for path in (path for path in found if path.is_file()):
            name, size = path.relative_to(self.file), path.stat().st_size
            etag = path.stat().st_mtime_ns
            if "comp" in query:
                entries += (
                    f"<Blob><Name>{name}</Name><Properties><Last-Modified>"
                    f"{formatdate(0, usegmt=True)}</Last-Modified><Content-Length>{size}"
                    f"</Content-Length><Content-Type>a/b</Content-Type><Etag>{etag}</Etag>"
                    "</Properties></Blob>"
                )
            else:
                entries += (
                    f"<Contents><Key>{name}</Key><Size>{size}</Size><ETag>{etag}</ETag>"
                    "<LastModified>1970-01-01T00:00:00Z</LastModified></Contents>"
                )
        if "comp" in query:
            return f"<EnumerationResults><Blobs>{entries}</Blobs></EnumerationResults>"
        return f"<ListBucketResult>{entries}</ListBucketResult>"

    def version(self):
        status = self.file.stat()
        modified = formatdate(status.st_mtime, usegmt=True)
        return {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": modified}

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def answering(reply):
    """Yield the URL of a server whose `reply` gives each request a status, a body and headers."""

    class Handler(_Handler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.answer(*reply(self))

        do_HEAD = do_PUT = do_POST = do_GET

    with WebServer(None, Handler) as server:
        yield f"http://127.0.0.1:{server.server_port}"

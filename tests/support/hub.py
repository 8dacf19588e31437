"""The few routes of the Hugging Face hub that a download uses, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def hub_server(repositories, monkeypatch):
    """Serves folders by name, and yields the list of files that were downloaded."""
    downloads, routes = [], {}
    for name, folder in repositories.items():
        files = {
            str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()
        }
        info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        tree = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        ]
        for revision in ("main", COMMIT):
            routes[f"/api/models/{name}/revision/{revision}"] = json.dumps(info).encode()
            routes[f"/api/models/{name}/tree/{revision}"] = json.dumps(tree).encode()
        routes |= {f"/{name}/resolve/{COMMIT}/{file}": data for file, data in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = routes.get(unquote(urlsplit(self.path).path))
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            if "/resolve/" in self.path:
                downloads.append(unquote(self.path).partition(f"{COMMIT}/")[2])
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield downloads
        finally:
            server.shutdown()

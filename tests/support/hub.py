"""The few routes of the Hugging Face hub that a download uses, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants


@contextmanager
def hub_server(repositories, monkeypatch, token=None):
    """Serves folders by NAME or NAME@REVISION, and yields the names of downloaded files."""
    downloads, routes = [], {}
    for label, folder in repositories.items():
        name, _, branch = label.partition("@")
        commit = hashlib.sha1(label.encode()).hexdigest()
        files = {
            str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()
        }
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        tree = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        ]
        bodies = {f"/{name}/resolve/{commit}/{file}": data for file, data in files.items()}
        for revision in (branch or "main", commit):
            bodies[f"/api/models/{name}/revision/{revision}"] = json.dumps(info).encode()
            bodies[f"/api/models/{name}/tree/{revision}"] = json.dumps(tree).encode()
        routes |= {path: (commit, body) for path, body in bodies.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            commit, body = routes.get(unquote(urlsplit(self.path).path), ("", None))
            if token and self.headers["Authorization"] != f"Bearer {token}":
                body = None  # as the hub hides a private model
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            if "/resolve/" in self.path:
                downloads.append(unquote(self.path).split("/", 5)[-1])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setenv("HF_ENDPOINT", endpoint)  # for a command
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield downloads
        finally:
            server.shutdown()

"""The few routes of the Hugging Face Hub that downloading a dataset needs, on the loopback address."""

import contextlib
import hashlib
import http.server
import json
import os
import threading
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextlib.contextmanager
def local_hub(name, files, home):
    """Serves `files` as the dataset `name`. Yields the environment for a client, and the files it fetched."""
    fetched = []
    entries = [
        {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for path, data in files.items()
    ]
    about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            route = unquote(urlsplit(self.path).path)
            if route.startswith(f"/api/datasets/{name}"):
                self.reply(200, json.dumps(entries if "/tree/" in route else about).encode())
            elif route.startswith(f"/datasets/{name}/resolve/"):
                path = route.split("/", 6)[6]
                fetched.extend([path] * (self.command == "GET"))
                self.reply(200, files[path])
            else:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            stated = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
            for key, value in {**stated, "X-Repo-Commit": COMMIT, **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield environment, fetched
        finally:
            server.shutdown()

"""A real S3 server (moto's) on the loopback address, which can be made slow or unreliable.

While it runs, the environment points every S3 client at it, with dummy credentials and with the lookup of
instance metadata off. Run as a script, it prints its port and lives until its standard input closes.
"""

import contextlib
import http.client
import json
import logging
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

SECRET = "dummy-secret-that-must-never-be-shown"


class S3Server:
    def __init__(self, port, pid, bucket, folder):
        self.port, self.pid, self.bucket = port, pid, bucket
        self.endpoint = f"http://127.0.0.1:{port}"
        #: What the profile msc://disk stands for. The profile msc://bucket stands for the bucket.
        self.disk = Path(folder, "disk")

    def url(self):
        """A new, empty prefix."""
        return f"s3://{self.bucket}/{secrets.token_hex(4)}"

    def upload(self, folder, url=None):
        """Copy a folder's files to `url` (by default a new prefix) with boto3, and return that URL."""
        url = url or self.url()
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{url}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return url

    def put(self, url, data):
        self.client.put_object(Bucket=self.bucket, Key=self._key(url), Body=data)

    def names(self, url):
        prefix = f"{self._key(url)}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return [item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", [])]

    def contents(self, url):
        """The bytes of every object under `url`, by its path from there."""
        keys = {name: f"{self._key(url)}/{name}" for name in self.names(url)}
        get = self.client.get_object
        return {name: get(Bucket=self.bucket, Key=key)["Body"].read() for name, key in keys.items()}

    @contextlib.contextmanager
    def faults(self, *, delay=0.0, refuse_every=0, cut_every=0, matching=""):
        """Delay requests by `delay` seconds, answer every nth with 503, and cut every nth GET's reply short.

        Only requests whose "METHOD /bucket/key" matches the pattern `matching` are counted and affected.
        The list that this yields is filled at the end with [method, key, bytes sent, fault] for each.
        """
        self._control(delay=delay, refuse_every=refuse_every, cut_every=cut_every, matching=matching)
        requests = []
        try:
            yield requests
        finally:
            requests += self._control()

    def _control(self, **settings):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", "/_faults", json.dumps(settings))
            return json.load(connection.getresponse())

    def _key(self, url):
        return str(url).split("/", 3)[3]


@contextlib.contextmanager
def local_s3() -> Iterator[S3Server]:
    import boto3

    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "MSC_"))}
    command = [sys.executable, __file__]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, env=kept | _DUMMY, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as process,
    ):
        server = S3Server(int(process.stdout.readline()), process.pid, f"b{secrets.token_hex(4)}", folder)
        server.disk.mkdir()
        bucket = {"type": "s3", "options": {"base_path": server.bucket, "endpoint_url": server.endpoint}}
        disk = {"type": "file", "options": {"base_path": str(server.disk)}}
        profiles = {"bucket": {"storage_provider": bucket}, "disk": {"storage_provider": disk}}
        Path(folder, "msc.json").write_text(json.dumps({"profiles": profiles}))
        pointing = {"AWS_ENDPOINT_URL": server.endpoint, "MSC_CONFIG": f"{folder}/msc.json"}
        with mock.patch.dict(os.environ, kept | _DUMMY | pointing, clear=True):
            server.client = boto3.client("s3", endpoint_url=server.endpoint)
            server.client.create_bucket(Bucket=server.bucket)
            try:
                yield server
            finally:
                process.kill()  # a forked child of the test may hold its standard input open


_DUMMY = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}


class _Unreliable:
    """WSGI middleware. A POST to /_faults sets the faults, and gets the requests since the one before."""

    def __init__(self, app):
        self.app, self.lock, self.settings, self.requests = app, threading.Lock(), {}, []

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        request = Request(environ)
        if request.path == "/_faults":
            with self.lock:
                self.settings, requests, self.requests = json.loads(request.data), self.requests, []
            return Response(json.dumps(requests))(environ, start_response)
        settings = self.settings
        if not settings or not re.search(settings["matching"], f"{request.method} {request.path}"):
            return self.app(environ, start_response)
        record = [request.method, "/".join(request.path.split("/")[2:]), 0, None]
        with self.lock:
            self.requests.append(record)
            refused, cut = (n and len(self.requests) % n == 0 for n in map(settings.get, _EVERY))
        time.sleep(settings["delay"])
        if refused:
            record[3] = "refused"
            request.get_data()
            return Response("<Error><Code>SlowDown</Code></Error>", 503)(environ, start_response)
        body = b"".join(self.app(environ, start_response))
        if cut and request.method == "GET":
            record[3], body = "cut", body[: len(body) // 2]
        record[2] = len(body)
        return [body]


_EVERY = ("refuse_every", "cut_every")


def _serve():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, _Unreliable(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()

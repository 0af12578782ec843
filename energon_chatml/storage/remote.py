"""Objects in a bucket, through multi-storage-client, which Energon reads with too.

That library's configuration gives the endpoints and credentials. We hold only URLs.
"""

import contextlib
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, TypeVar

from ..errors import UserError
from .paths import FileInfo, VirtualPath
from .ranges import RangeReader

if TYPE_CHECKING:
    from multistorageclient import StorageClient
    from multistorageclient.types import ObjectMetadata

T = TypeVar("T")

_ATTEMPTS = 3
_URL_SYNTAX = re.compile("[#?;]")


class StorageError(OSError):
    """A request failed on every attempt. This says nothing about the data, so no row is blamed for it."""


@dataclass(frozen=True)
class RemotePath(VirtualPath):
    """An object, or the objects under a prefix."""

    #: s3://BUCKET or msc://PROFILE
    root: str

    def __str__(self) -> str:
        return f"{self.root}/{self.key}" if self.key else self.root

    def is_dir(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self._request("look up", lambda client, key: client.info(key and f"{key}/")))
        return False

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket has no folders to make."""

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError) if missing_ok else contextlib.nullcontext():
            self._request("delete", lambda client, key: client.delete(key))

    def read_bytes(self) -> bytes:
        return bytes(self._request("read", lambda client, key: client.read(key)))

    def read_range(self, start: int, size: int) -> bytes:
        from multistorageclient.types import Range, RetryableError

        def read(client: "StorageClient", key: str) -> bytes:
            try:
                return bytes(client.read(key, Range(start, size)))
            except (RuntimeError, RetryableError) as error:
                if "status_code: 416" in str(error):  # the range starts past the object's end
                    return b""
                raise

        return self._request("read", read) if size > 0 else b""

    def upload(self, file: IO[bytes]) -> None:
        """Store all of a seekable file. The object appears only when it is whole."""

        def send(client: "StorageClient", key: str) -> None:
            # The client closes what it is given, and a further attempt needs the file again.
            client.upload_file(key, RangeReader.of(file))

        self._request("write", send)

    def info(self) -> FileInfo:
        item = self._request("look up", lambda client, key: client.info(key, strict=False))
        if item.type != "file":
            raise self.missing()
        return _info(item)

    def list_files(self, *, recursive: bool) -> dict[str, FileInfo]:
        def listing(client: "StorageClient", key: str) -> dict[str, FileInfo]:
            prefix = key and f"{key}/"
            found = client.list(prefix, include_directories=not recursive)
            return {item.key.removeprefix(prefix): _info(item) for item in found if item.type == "file"}

        return self._request("list", listing)

    def resolve_client(self) -> tuple["StorageClient", str]:
        """The library's client, which it makes anew after a fork, and the key by which that knows us."""
        import multistorageclient

        plain = _URL_SYNTAX.split(self.key, 1)[0]  # older releases would take the rest for a query
        try:
            client, key = multistorageclient.resolve_storage_client(f"{self.root}/{plain}")
            return client, key + self.key[len(plain) :]
        except ImportError as error:
            raise UserError(
                f"{self} needs a package that is missing ({error}). For S3, run `pip install boto3`, or "
                "install energon_chatml with its [s3] extra."
            ) from None
        except (ValueError, RuntimeError) as error:
            # The library's own message may quote its configuration, with the credentials in it.
            raise UserError(
                f"{self}: multi-storage-client can't set up {self.root} ({type(error).__name__}). Check that "
                "its configuration (the file that MSC_CONFIG names, or ~/.msc_config.yaml) is valid and has "
                "this profile."
            ) from None

    def _request(self, verb: str, call: Callable[["StorageClient", str], T]) -> T:
        """The library tries a read or write again if it is throttled or cut short. We retry the rest."""
        from multistorageclient.types import RetryableError

        client, key = self.resolve_client()
        attempt = 0
        while True:
            try:
                return call(client, key)
            except FileNotFoundError:
                raise self.missing() from None
            except PermissionError:
                raise StorageError(f"{self}: no permission to {verb} it. Check the credentials.") from None
            except (RetryableError, RuntimeError) as error:
                attempt += 1
                retried_already = isinstance(error, RetryableError) and verb in ("read", "write")
                if retried_already or attempt == _ATTEMPTS:
                    raise StorageError(
                        f"{self}: every attempt to {verb} it failed ({error}). Check the endpoint and the "
                        "credentials, and run the same command again."
                    ) from None
                time.sleep(random.SystemRandom().uniform(0, 2**attempt / 2))


def _info(item: "ObjectMetadata") -> FileInfo:
    version = f"ETag {item.etag}" if item.etag else f"modified at {item.last_modified}"
    return FileInfo(item.content_length, f"{item.content_length} bytes, {version}")

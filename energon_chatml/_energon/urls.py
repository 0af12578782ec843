"""Letting Energon's own files, such as a metadataset, name a dataset by its s3:// URL."""

from megatron.energon.epathlib import EPath

from .. import storage

_split_protocol = EPath._split_protocol


def accept_s3_urls() -> None:
    """EPath refuses them, although its storage client has a profile for every bucket."""

    def split_protocol(path: str) -> tuple[str | None, str | None, str]:
        return _split_protocol(storage.energon_name(path) if path[:5].lower() == "s3://" else path)

    EPath._split_protocol = staticmethod(split_protocol)

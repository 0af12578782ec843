"""hf://datasets/OWNER/NAME[@REVISION][/PATH]: files of a Hub dataset, by way of Hugging Face's own cache."""

import glob
import os
from typing import Any

from ..errors import UserError


def is_hub_url(name: object) -> bool:
    return isinstance(name, str) and name[:5].lower() == "hf://"


def download(url: str) -> str:
    """Fetch the file, folder or glob that `url` names, and return the local name of the same."""
    from huggingface_hub import HfFileSystem, errors, snapshot_download

    if not url[5:].startswith("datasets/"):
        raise UserError(f"{url} names no dataset. Write hf://datasets/OWNER/NAME, and then any path in it.")
    try:
        found: Any = HfFileSystem().resolve_path(url[5:].rstrip("/"))  # its class differs between releases
        # The Hub's * crosses folders, so it fetches all that the same glob matches here, and maybe more.
        pattern = found.path_in_repo.replace("**/", "*")
        wanted = [pattern, glob.escape(pattern), f"{pattern}/*"] if pattern else None
        folder = snapshot_download(
            found.repo_id, repo_type="dataset", revision=found.revision, allow_patterns=wanted
        )
    except (OSError, ValueError, NotImplementedError, errors.HfHubHTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{url} can't be fetched ({cause}). Check the name and the connection. For a private or gated "
            "dataset, run `hf auth login`."
        ) from None
    local = os.path.join(folder, found.path_in_repo)
    if not (os.path.exists(local) or glob.glob(local, recursive=True)):
        raise UserError(f"{url}: the dataset has no such file or folder. Check the path.")
    return local

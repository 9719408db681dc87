"""Downloads from the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerlens.errors import LayerlensError


@contextmanager
def downloading(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client and timm raise many unrelated types.
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise LayerlensError(f"Could not get {what} from the Hugging Face hub: {cause}. {remedy}") from error


def download_data(address: str) -> Path:
    from huggingface_hub import snapshot_download

    match = re.fullmatch(r"hf://?datasets/([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*?))?/?", address)
    if not match:
        raise LayerlensError(f"Expected hf://datasets/owner/name[@revision][/folder], but got {address}.")
    repository, revision, inside = match.groups()
    patterns = [inside, f"{inside}/*"] if inside else None
    with downloading(address, "You can give a local folder instead."):
        folder = snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=patterns)
    return Path(folder, inside or "")

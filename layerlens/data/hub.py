"""Downloads from the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerlens.errors import LayerlensError

ADDRESS_FORM = "hf://datasets/owner/name[@revision][/folder]"


@contextmanager
def downloading(what: str, remedy: str) -> Iterator[None]:
    """Turns a failed download into an error with the hub's whole message, which says how to gain access."""
    try:
        yield
    except Exception as error:  # The hub's client and timm raise many unrelated types.
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise LayerlensError(f"Could not get {what} from the Hugging Face hub: {cause}. {remedy}") from error


def download_data(address: str) -> Path:
    """The local copy of the repository, folder or file at an `hf://` address."""
    from huggingface_hub import parse_hf_uri, snapshot_download

    try:
        # `Path` turns the two slashes into one.
        uri = parse_hf_uri(re.sub("^hf:/+", "hf://", address).rstrip("/"))
    except ValueError as error:
        raise LayerlensError(f"Expected {ADDRESS_FORM}. {error}") from error
    if uri.type != "dataset":
        raise LayerlensError(f"Expected {ADDRESS_FORM}, but {address} is the address of a {uri.type}.")
    inside = uri.path_in_repo
    patterns = [inside, f"{inside}/*"] if inside else None
    with downloading(address, "You can give a local folder instead."):
        folder = snapshot_download(uri.id, repo_type="dataset", revision=uri.revision, allow_patterns=patterns)
    return Path(folder, inside)

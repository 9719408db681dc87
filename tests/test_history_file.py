"""`train` replaces the history file beside its checkpoint only if it wrote it."""

import pandas as pd
import pytest

import layerlens as ll
from layerlens.training import train

QUICK = {"epochs": 1, "limit": 8, "precision": "float32"}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("content", [b"mine", pd.DataFrame({"epoch": [1]}).to_parquet()], ids=["text", "parquet"])
def test_the_users_own_history_is_kept(images, tmp_path, content, overwrite):
    (tmp_path / "net.history.parquet").write_bytes(content)
    with pytest.raises(ll.LayerlensError, match=r"net\.history\.parquet is in the way"):
        train("vit-small", images, tmp_path / "net.safetensors", overwrite=overwrite, **QUICK)
    assert (tmp_path / "net.history.parquet").read_bytes() == content
    assert not (tmp_path / "net.safetensors").exists()


def test_a_history_belongs_to_one_checkpoint(images, tmp_path):
    history, file = train("vit-small", images, tmp_path / "net", **QUICK), tmp_path / "net.history.parquet"
    with pytest.raises(ll.LayerlensError, match=r"not the history of net\.safetensors"):
        train("vit-small", images, tmp_path / "net.safetensors", **QUICK)
    history.to_parquet(file)  # As in version 1, it no longer names its checkpoint.
    train("vit-small", images, tmp_path / "net", **QUICK)
    (tmp_path / "net").unlink()
    again = train("vit-small", images, tmp_path / "net", seed=1, **QUICK)
    pd.testing.assert_frame_equal(pd.read_parquet(file), again)

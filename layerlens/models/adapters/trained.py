"""The early-exit networks that `layerlens train` has trained."""

from pathlib import Path

from layerlens.data.images import Preprocessing
from layerlens.errors import LayerlensError
from layerlens.models.adapters.base import Adapter, Origin
from layerlens.training.checkpoints import read_checkpoint


class CheckpointAdapter(Adapter):
    def __init__(self, path: Path) -> None:
        checkpoint = read_checkpoint(path)
        if checkpoint.epochs_done < checkpoint.settings["epochs"]:
            raise LayerlensError(
                f"{path} is unfinished, at epoch {checkpoint.epochs_done} of {checkpoint.settings['epochs']}. "
                "Run the same `layerlens train` again to finish it."
            )
        super().__init__(checkpoint.network(path), checkpoint.settings["architecture"], Origin(str(path.absolute())))
        self.checkpoint, self.namings = checkpoint, [checkpoint.classes]
        self.preprocessing = Preprocessing.from_config(checkpoint.preprocessing)

"""One optimisation step on the mean of the exits' losses."""

from collections import defaultdict

import torch
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from layerlens.devices import has_fast_bfloat16
from layerlens.errors import require_choice
from layerlens.ranks import Ranks
from layerlens.training.recipes import Recipe


class Stepper:
    """A network on its device, with its optimiser. `precision` is `auto`, `float32` or `bfloat16` (mixed)."""

    def __init__(self, network: nn.Module, recipe: Recipe, device: torch.device, precision: str, ranks: Ranks) -> None:
        require_choice("training precision", precision, ("auto", "float32", "bfloat16"))
        for module in network.modules():
            if isinstance(module, Attention) and device.type == "cpu":
                # The fused backward pass is several times slower than two matrix products in bfloat16.
                module.fused_attn = False  # type: ignore[misc]
        self.network = network.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = recipe.make_optimizer(network)
        self.recipe, self.device, self.ranks = recipe, device, ranks
        self._shared = DistributedDataParallel(network) if ranks.size > 1 else network
        self.mixed = has_fast_bfloat16(device) if precision == "auto" else precision == "bfloat16"

    def logits(self, images: Tensor) -> Tensor:
        """Of shape (samples, classes, exits)."""
        network = self._shared if self.network.training else self.network
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed, cache_enabled=False):
            return torch.stack(network(images), dim=2).float()

    def step(self, images: Tensor, labels: Tensor, done: float) -> tuple[Tensor, Tensor]:
        """Learn from one batch, at the share `done` of the schedule. Returns each exit's summed loss and errors."""
        self.recipe.set_rate(self.optimizer, done)
        logits = self.logits(images)
        targets = labels[:, None].expand(-1, logits.shape[2])
        losses = cross_entropy(logits, targets, reduction="none")
        self.optimizer.zero_grad()
        losses.mean().backward()
        self.optimizer.step()
        return losses.detach().sum(dim=0), (logits.argmax(dim=1) != targets).sum(dim=0)

    def optimizer_tensors(self) -> dict[str, Tensor]:
        state = self.optimizer.state_dict()["state"]
        return {f"{at}/{key}": torch.as_tensor(value) for at in state for key, value in state[at].items()}

    def restore_optimizer(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for name, tensor in tensors.items():
            at, key = name.split("/")
            # In the weight's own memory layout, as it was before saving.
            like = weights[int(at)]
            state[int(at)][key] = torch.empty_like(like).copy_(tensor) if tensor.shape == like.shape else tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

"""The two synthetic regression sets of Jazbec et al., and their residual network with 16 exits.

    python synthetic_regression.py wiggle|3-clusters FOLDER [EPOCHS]

writes train.parquet, test.parquet, wide.parquet (the test set plus inputs without targets, also far from the
data) and the trained network's weights.pt.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

WIDTH, BLOCKS, NOISE, BATCH = 20, 15, 0.25, 128


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.BatchNorm1d(WIDTH)) for _ in range(BLOCKS)
        )
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(BLOCKS + 1))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        states = [self.stem(x)]
        for block in self.blocks:
            states.append(states[-1] + block(states[-1]))
        return [head(state) for head, state in zip(self.heads, states, strict=True)]


def draw(name: str, random: np.random.Generator) -> pd.DataFrame:
    if name == "wiggle":
        x = random.normal(5, 2.5, 900)
        y = np.sin(np.pi * x) + 0.2 * np.cos(4 * np.pi * x) - 0.3 * x
    elif name == "3-clusters":
        x = np.concatenate([random.uniform(low, high, 334) for low, high in ((-1, 0), (1.7, 2.5), (4, 5))])
        y = x - 0.1 * x**2 + np.cos(np.pi * x / 2)
    else:
        sys.exit(__doc__)
    return pd.DataFrame({"x": x, "y": y + random.normal(0, NOISE, len(x))})


def fit(data: pd.DataFrame, epochs: int) -> Network:
    x, y = (torch.tensor(data[[column]].to_numpy(), dtype=torch.float32) for column in "xy")
    network, steps = Network(), len(x) // BATCH
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).tensor_split(steps):
            optimizer.zero_grad()
            (torch.cat(network(x[batch]), dim=1) - y[batch]).square().mean().backward()
            optimizer.step()
            schedule.step()
    return network


def main(name: str, folder: str, epochs: str = "500") -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    random, out = np.random.default_rng(0), Path(folder)
    train, test = draw(name, random), pd.concat([draw(name, random) for _ in range(4)])
    reach = np.ptp(train["x"])
    grid = pd.DataFrame({"x": np.linspace(train["x"].min() - reach, train["x"].max() + reach, 2000)})
    out.mkdir(parents=True, exist_ok=True)
    for file, frame in {
        "train": train,
        "test": test,
        "wide": pd.concat([test.sample(1000, random_state=0), grid]),
    }.items():
        frame.to_parquet(out / f"{file}.parquet", index=False)
    torch.save(fit(train, int(epochs)).state_dict(), out / "weights.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])

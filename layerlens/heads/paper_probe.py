"""The timeline paper's probe (its section 10.2): SGD on raw pooled features. It underfits."""

import torch
from torch.nn.functional import cross_entropy, linear

from layerlens.heads.features import Examples, mean_loss
from layerlens.heads.modules import LinearHead

BATCH = 256
MAX_EPOCHS = 100
PATIENCE = 10
# The paper divides the rate by 10 "upon plateau", and does not say after how many epochs.
PLATEAU = 3


def fit_paper(fit: Examples, select: Examples, classes: int, seed: int) -> LinearHead:
    head = LinearHead(fit.width, classes).to(fit.device)
    weights = torch.nn.ParameterList(map(torch.zeros_like, (head.weight, head.bias)))
    optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.1, patience=PLATEAU)
    random = torch.Generator().manual_seed(seed)
    best_loss, best_epoch = torch.inf, 0
    for epoch in range(MAX_EPOCHS):
        for features, labels in fit:
            for batch in torch.randperm(len(labels), generator=random).to(labels.device).split(BATCH):
                optimizer.zero_grad()
                with torch.enable_grad():
                    cross_entropy(linear(features[batch], *weights), labels[batch], label_smoothing=0.1).backward()
                optimizer.step()
        loss = mean_loss(select, lambda features: linear(features, *weights))
        schedule.step(loss)
        if loss < best_loss:
            best_loss, best_epoch = loss, epoch
            head.load_state_dict({"weight": weights[0], "bias": weights[1]}, strict=False)
        elif epoch - best_epoch >= PATIENCE:
            break
    return head

"""The network of `embedding_mlp` in PyTorch: `python fit_network.py ROWS PARAMS`.

It runs in the peers' environment, and prints the time of its second fit with the test outputs.
"""

import json
import math
import sys
import time

import numpy as np
import torch
from torch import nn


class Network(nn.Module):
    """All members in batched products."""

    def __init__(self, n_inputs: int, sources: torch.Tensor, n_classes: int, params: dict) -> None:
        super().__init__()
        n_members, n_hidden, n_waves = params["n_members"], params["hidden_units"], len(sources)
        self.sources, self.dropout = sources, nn.Dropout(params["dropout"])
        scales = torch.cat([torch.ones(n_inputs), torch.full((n_waves,), 0.3)])
        self.scales = nn.Parameter(scales.repeat(n_members, 1, 1))
        self.frequencies = nn.Parameter(
            params["frequency_scale"] * torch.randn(n_members, 1, n_waves)
        )
        self.phases = nn.Parameter(torch.rand(n_members, 1, n_waves))
        sizes = (n_inputs + n_waves, n_hidden), (n_hidden, n_hidden), (n_hidden, n_classes)
        self.weights = nn.ParameterList(torch.randn(n_members, a, b) / a**0.5 for a, b in sizes)
        self.biases = nn.ParameterList(torch.zeros(n_members, 1, b) for _, b in sizes)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        turns = torch.addcmul(self.phases, inputs[..., self.sources], self.frequencies)
        values = torch.cat([inputs, torch.sin(2 * math.pi * turns)], dim=2) * self.scales
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = self.dropout(nn.functional.silu(values)) if depth else values
            values = torch.baddbmm(biases, values, weights)
        return values


def fit_network(rows: dict[str, torch.Tensor], params: dict) -> Network:
    inputs, labels, rate = rows["train"], rows["labels"].long(), params["learning_rate"]
    network = Network(inputs.shape[1], rows["sources"], int(labels.max()) + 1, params)
    groups = [
        {"params": [network.scales], "lr": 20 * rate, "weight_decay": params["weight_decay"] / 20},
        {"params": [network.frequencies, network.phases], "lr": 3 * rate, "weight_decay": 0},
        {"params": [*network.weights, *network.biases]},
    ]
    optimizer = torch.optim.AdamW(
        groups, rate, betas=(0.9, 0.98), weight_decay=params["weight_decay"], fused=True
    )
    n_steps = params["max_iter"] * len(inputs) // params["batch_size"]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_steps)
    for _ in range(params["max_iter"]):
        order = torch.stack([torch.randperm(len(inputs)) for _ in range(params["n_members"])])
        for batch in order.split(params["batch_size"], dim=1):
            logits = network(inputs[batch]).flatten(0, 1)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels[batch].flatten()).backward()
            optimizer.step()
            schedule.step()
    return network.eval()


def main(path: str, params: dict) -> None:
    torch.set_num_threads(1)
    rows = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    fit_network(rows, params | {"max_iter": 1})
    start = time.perf_counter()
    network = fit_network(rows, params)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        outputs = network(rows["test"].expand(params["n_members"], -1, -1)).double().softmax(dim=2)
    print(json.dumps({"seconds": seconds, "outputs": outputs.mean(dim=0).tolist()}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))

"""The optimizer of the dense network weights, which are replicated on every worker."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.store.upgrade import upgrade_weights

SIGNALS = 4


class DenseOptimizer:
    """Adam, on gradients that are summed over the workers.

    The network's parameters become views of one flat tensor, so that a step is one all-reduce and
    one update. `signals` holds 4 extra numbers, the loss and three flags, that the same all-reduce
    sums.
    """

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._network = network.to(device)
        parameters = list(network.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self._weights = torch.zeros(sum(sizes), device=device)
        self._exchanged = torch.zeros(sum(sizes) + SIGNALS, device=device)
        self._gradients, self.signals = self._exchanged.split([sum(sizes), SIGNALS])
        views = zip(self._weights.split(sizes), self._gradients.split(sizes), strict=True)
        for parameter, (weights, gradients) in zip(parameters, views, strict=True):
            parameter.data = weights.view_as(parameter).copy_(parameter.data)
            parameter.grad = gradients.view_as(parameter)

        self._weights.grad = self._gradients
        self._adam = torch.optim.Adam([self._weights], fused=True)
        # Adam would make these at its first step, but a checkpoint is loaded into them before it.
        self._adam.state[self._weights] = {
            "step": torch.zeros((), device=device),
            "exp_avg": torch.zeros_like(self._weights),
            "exp_avg_sq": torch.zeros_like(self._weights),
        }

    def clear(self) -> None:
        self._exchanged.zero_()

    def all_reduce(self) -> None:
        if dist.get_world_size() > 1:
            dist.all_reduce(self._exchanged)

    def step(self, rate: float, clip_value: float | None) -> None:
        if not len(self._weights):
            return
        if clip_value:
            self._gradients.clamp_(-clip_value, clip_value)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()

    def save(self, weights_path: Path, state_path: Path) -> None:
        for path, tensors in self._stored_tensors(weights_path, state_path).items():
            save_tensors(path, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})

    def load(self, weights_path: Path, state_path: Path) -> None:
        for path, tensors in self._stored_tensors(weights_path, state_path).items():
            stored = upgrade_weights(TensorFile(path), tensors)
            for name, tensor in tensors.items():
                tensor.copy_(torch.tensor(stored[name]))  # `from_numpy` warns if read-only

    def set_buffers(self, buffers: Mapping[str, np.ndarray]) -> None:
        for name, values in buffers.items():
            self._network.get_buffer(name).copy_(torch.tensor(values))

    def _stored_tensors(
        self, weights_path: Path, state_path: Path
    ) -> dict[Path, dict[str, Tensor]]:
        """Return the tensors to save or load in place, by file and then by stored name."""
        adam = self._adam.state[self._weights]
        state = {
            "mean": adam["exp_avg"],
            "square": adam["exp_avg_sq"],
            "step": adam["step"].view(1),
        }
        return {weights_path: self._network.state_dict(), state_path: state}

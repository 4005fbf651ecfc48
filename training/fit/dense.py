"""The network's weights: one flat tensor, so that a step is one all-reduce and one update."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from embeddings.mesh import Mesh
from embeddings.tensorfile import TensorFile, save_tensors

SIGNALS = 3  # numbers that ride along with the gradients
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class DenseOptimizer:
    """Adam, on gradients that are summed over the workers."""

    def __init__(self, network: nn.Module, device: torch.device, mesh: Mesh | None) -> None:
        self._network, self._mesh = network.to(device), mesh
        parameters = list(network.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self._weights = torch.zeros(sum(sizes), device=device)
        self._exchanged = torch.zeros(sum(sizes) + SIGNALS, device=device)
        self._gradients, self.signals = self._exchanged.split([sum(sizes), SIGNALS])
        for number, parameter in enumerate(parameters):
            own = self._weights.split(sizes)[number].view_as(parameter)
            parameter.data = own.copy_(parameter.data)
            parameter.grad = self._gradients.split(sizes)[number].view_as(parameter)
        self._state = {name: torch.zeros_like(self._weights) for name in ("mean", "square")}
        self._state["step"] = torch.zeros(1, device=device)

    def clear(self) -> None:
        self._exchanged.zero_()

    def exchange(self) -> None:
        if self._mesh:
            self._mesh.add_up(self._exchanged.numpy())
        elif dist.get_world_size() > 1:
            dist.all_reduce(self._exchanged)

    def step(self, rate: float, clip_value: float | None) -> None:
        if not len(self._weights):
            return
        if clip_value:
            self._gradients.clamp_(-clip_value, clip_value)
        state = self._state
        # The kernel of torch.optim.Adam(fused=True). Its wrapper costs more than a small update.
        torch._fused_adam_(
            [self._weights],
            [self._gradients],
            [state["mean"]],
            [state["square"]],
            [],
            [state["step"].add_(1)[0]],
            lr=rate,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            weight_decay=0.0,
            eps=_EPSILON,
            amsgrad=False,
            maximize=False,
        )

    def save(self, weights: Path, state: Path) -> None:
        for path, tensors in ((weights, self._network.state_dict()), (state, self._state)):
            save_tensors(path, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})

    def load(self, weights: Path, state: Path) -> None:
        for path, tensors in ((weights, self._network.state_dict()), (state, self._state)):
            stored = TensorFile(path)
            for name, tensor in tensors.items():
                tensor.copy_(torch.from_numpy(stored[name]))

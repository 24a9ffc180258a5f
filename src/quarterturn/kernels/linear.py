"""Large float32 linear layers through oneDNN. On AMD processors PyTorch's default is half as fast."""

import torch
from torch import Tensor, nn

# Below this many multiplications, changing the layout costs more than it saves.
_LEAST_WORK = 1 << 24


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        plain = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or x.dtype != torch.float32
        if plain or x.numel() * self.out_features < _LEAST_WORK:
            return super().forward(x)
        return super().forward(x.contiguous().to_mkldnn()).to_dense()


def use_onednn_linear(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.Linear and torch.backends.mkldnn.is_available():
            layer.__class__ = OneDnnLinear

"""Folding of a frozen network's batch norms into the preceding convolutions."""

import copy

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


def fold_batch_norms(network: nn.Module, probe: Tensor) -> nn.Module:
    """Return a faster equivalent of `network`, or `network` if folding changes its output."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    folded = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    pairs, expected = _trace_pairs(folded, probe)
    if not pairs:
        return network
    for name, convolution in pairs.items():
        norm = folded.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d)
        if norm.running_mean is None or norm.running_var is None:
            continue
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            *(convolution.weight, convolution.bias, norm.running_mean, norm.running_var),
            *(norm.eps, norm.weight, norm.bias),
        )
        folded.set_submodule(name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
    # A convolution whose output also feeds a skip connection cannot be folded.
    relative_error = (folded(probe)[0] - expected).norm() / expected.norm()
    return folded if relative_error < 1e-3 else network


def _trace_pairs(network: nn.Module, probe: Tensor) -> tuple[dict[str, nn.Conv2d], Tensor]:
    """Run `probe` through `network` to find the batch norms that directly follow a convolution.

    Returns the convolution for each such batch norm's name, and the network's output.
    """
    names = {module: name for name, module in network.named_modules()}
    pairs: dict[str, nn.Conv2d] = {}
    last_convolution: tuple[nn.Conv2d, Tensor] | None = None

    def record_pair(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_convolution
        if isinstance(module, nn.Conv2d):
            last_convolution = module, output
        elif last_convolution and inputs[0] is last_convolution[1]:
            pairs[names[module]] = last_convolution[0]

    traced_types = (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)
    hooks = [
        module.register_forward_hook(record_pair)
        for module in names
        if type(module) in traced_types
    ]
    with torch.no_grad():
        output = network(probe)[0]
    for hook in hooks:
        hook.remove()
    return pairs, output

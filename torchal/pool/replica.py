"""A private copy of a large network, in its own dtype, checked on a few rows."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from torchal.models.derivatives.copies import deep_copy
from torchal.models.derivatives.snapshot import count_outputs, last_step, not_differentiable


class Replica:
    """An eval-mode copy of `module`, for inputs like `probe`, in which `names` are the unknowns."""

    def __init__(self, module: nn.Module, names: Collection[str], probe: Tensor) -> None:
        self._name = type(module).__name__
        self.module = _eval_copy(module, names)
        self.parameters = {name: self.module.get_parameter(name) for name in names}
        self._input_dtypes: dict[torch.dtype, torch.dtype] = {}
        outputs = self.try_out(probe)
        self.output_count = outputs.shape[1]
        self._require_rows_apart(self.as_input(probe), outputs)
        output = self.module(self.as_input(probe[:1]))
        self.last_step = last_step(output)
        self._require_own_gradients(output.sum(), module)

    def as_input(self, rows: Tensor) -> Tensor:
        """A copy of the rows, since a forward may write to them, in the dtype that it takes."""
        if rows.dtype not in self._input_dtypes:
            self.try_out(rows[:2])
        converted = rows.to(self._input_dtypes[rows.dtype], copy=True)
        if not converted.is_floating_point() and (cut := converted != rows).any():
            raise ValueError(
                f"{self._name} takes whole numbers, but an input is {rows[cut][0]:g}; correct it, "
                "or leave its row out."
            )
        return converted

    def try_out(self, probe: Tensor) -> Tensor:
        """Find the dtype in which the module takes such rows, and give its outputs, (n, c)."""
        errors = []
        for dtype in self._dtypes_for(probe):
            try:
                outputs = self.module(probe.to(dtype, copy=True))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a user's forward may raise anything
                errors.append(error)
                continue
            count = count_outputs(self._name, outputs, probe)
            self._input_dtypes[probe.dtype] = dtype
            return outputs.detach().reshape(len(probe), count)
        reasons = "; then, in another dtype: ".join(dict.fromkeys(map(str, errors)))
        raise ValueError(
            f"{self._name} failed on inputs of shape {tuple(probe.shape)}: {reasons.rstrip('.')}. "
            "Give rows of the shape that it takes. Its forward must accept one tensor with any "
            "number of rows, so prefer squeeze(-1) to squeeze()."
        ) from errors[0]

    def _dtypes_for(self, probe: Tensor) -> list[torch.dtype]:
        own = {value.dtype for value in self.module.parameters() if value.is_floating_point()}
        # Half precision comes last: it would round a column of category numbers.
        own |= {torch.promote_types(dtype, torch.float32) for dtype in own}
        floats = sorted(own, key=lambda dtype: (-dtype.itemsize, str(dtype)))
        whole = [torch.long] if probe.long().to(probe.dtype).equal(probe) else []
        return ([] if probe.is_floating_point() else [probe.dtype]) + floats + whole

    def _require_rows_apart(self, probe: Tensor, outputs: Tensor) -> None:
        alone = torch.cat([self.try_out(row) for row in probe.split(1)])
        if alone.shape != outputs.shape or not close(alone, outputs):
            raise ValueError(
                f"{self._name} gives a row a different output alone than in a batch; in eval mode "
                "its forward must be deterministic and keep the rows apart."
            )

    def _require_own_gradients(self, total: Tensor, original: nn.Module) -> None:
        """A copied lambda still reaches the `original`, whose gradients would go uncounted."""
        outsiders = {name: original.get_parameter(name) for name in self.parameters}
        if not total.requires_grad:
            return
        try:
            leaves = [*outsiders.values(), *self.parameters.values()]
            slopes = torch.autograd.grad(total, leaves, allow_unused=True)
        except RuntimeError as error:
            raise not_differentiable(self._name, error) from error
        for name, slope in zip(outsiders, slopes, strict=False):
            if slope is not None:
                raise ValueError(
                    f"{self._name} reaches {name} through a lambda, a closure or a global, which "
                    "a copy of the module cannot follow; use it in forward or a method."
                )


def close(found: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding, coarse in half precision and in cuDNN. NaN is reported later."""
    tolerance = max(8 * torch.finfo(found.dtype).eps, 1e-4 if found.is_cpu else 1e-3)
    return not (found - expected).abs().max() > tolerance * expected.abs().max()


def _eval_copy(module: nn.Module, names: Collection[str]) -> nn.Module:
    copies = {id(buffer): buffer.clone() for buffer in module.buffers()}
    for name, value in module.named_parameters():
        copies[id(value)] = nn.Parameter(value.detach().clone(), name in names)
    duplicate = deep_copy(module, copies).eval()
    for part in duplicate.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = part.scale_grad_by_freq = False  # aids to training that alter gradients
        if isinstance(part, nn.TransformerEncoder):
            part.use_nested_tensor = False  # it would branch on the mask, which vmap cannot
        if isinstance(part, nn.RNNBase):
            # cuDNN differentiates only in training mode, and warns unless the weights adjoin.
            part.training, part.dropout = next(part.parameters()).is_cuda, 0.0
            part.flatten_parameters()
            vars(part)["flatten_parameters"] = lambda: None  # it would fail on vmap's weights
    return duplicate

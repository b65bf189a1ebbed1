"""A module as a pure function of a flat parameter vector and a batch of rows."""

import re
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchal.models.derivatives.copies import Float64, deep_copy, float64_copy, shallow_copy

GLOBAL_STATE = threading.RLock()
"""Held while a process-wide setting is borrowed, so that threads put back what they found."""

_REARRANGES = re.compile(
    "(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice|Cat|Clone|ToCopy|Alias)Backward"
)


class Snapshot:
    """A float64, eval-mode copy of a module, and the way to call it on inputs like `rows`."""

    def __init__(self, module: nn.Module, rows: Tensor, frozen: Collection[str]) -> None:
        self.name = type(module).__name__
        require_supported(module)
        self.module, tensors = float64_copy(module, rows.device)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in frozen)
        self.trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if not self.trainable:
            raise ValueError(
                f"{self.name} has no trainable parameters; wrap the unknowns in nn.Parameter, "
                "assign them to the module (or to an nn.ParameterList) and leave one unfrozen."
            )
        self.start = torch.cat([p.detach().flatten() for p in self.trainable.values()])
        if self.start.isnan().any():
            name = next(name for name, p in self.trainable.items() if p.isnan().any())
            raise ValueError(f"The parameter {name} starts at NaN; start it at a number.")
        self._padding = self._prepare_embeddings()
        self.outsiders = [t for t in (*tensors, *module.parameters()) if t.requires_grad]
        """Tensors that want a gradient but cannot get one through `theta`."""

        self.has_aliases = False
        """Whether parameters are also reached by another route, such as a plain list."""
        self.takes_integers = False
        self._one_at_a_time = self._needs_two_rows = False
        self._widening: Float64 | None = Float64()
        # cuDNN cannot differentiate a recurrent layer in eval mode.
        self._avoids_cudnn = rows.is_cuda and any(
            isinstance(part, nn.RNNBase) for part in self.module.modules()
        )
        self.output_count = self._find_convention(rows)

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        parts = theta.split_with_sizes([parameter.numel() for parameter in self.trainable.values()])
        named = zip(self.trainable.items(), parts, strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in named}

    def hold_padding(self, theta: Tensor) -> Tensor:
        """`theta`, (..., P), with the padding rows of embeddings as they started."""
        return theta if self._padding is None else torch.where(self._padding, self.start, theta)

    def __call__(self, theta: Tensor, rows: Tensor) -> Tensor:
        """The outputs, (n, c), differentiable in `theta`, (P,)."""
        module = self._holding(theta)
        if self._one_at_a_time:
            return torch.cat([self._run(module, row).reshape(1, -1) for row in rows.split(1)])
        if self._needs_two_rows and len(rows) == 1:
            return self._run(module, torch.cat([rows, rows])).reshape(2, -1)[:1]
        return self._run(module, rows).reshape(len(rows), -1)

    def _prepare_embeddings(self) -> Tensor | None:
        """Ask for dense, unscaled gradients, and mark the padding, (P,), which is never trained."""
        padding = torch.zeros_like(self.start, dtype=torch.bool)
        marks = {id(self.trainable[name]): part for name, part in self.unflatten(padding).items()}
        for part in self.module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = part.scale_grad_by_freq = False
                if part.padding_idx is not None and id(part.weight) in marks:
                    marks[id(part.weight)][part.padding_idx] = True
        return padding if padding.any() else None

    def _holding(self, theta: Tensor) -> nn.Module:
        named = self.unflatten(self.hold_padding(theta))
        # Copies, since a forward may clip its parameters in place.
        replacements = {id(self.trainable[name]): value.clone() for name, value in named.items()}
        if not self.has_aliases:
            return shallow_copy(self.module, replacements)
        return deep_copy(self.module, {id(t): t for t in self.outsiders} | replacements)

    def _run(self, module: nn.Module, rows: Tensor) -> Any:
        with ExitStack() as stack:
            if self._avoids_cudnn:
                # `cudnn.flags` raises once the user has set a precision of their own.
                cudnn = torch.backends.cudnn
                stack.enter_context(GLOBAL_STATE)
                stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            if self._widening is not None:
                stack.enter_context(self._widening)
            # A copy, since a forward may write to its argument.
            return module(rows.long() if self.takes_integers else rows.clone())

    @torch.no_grad()
    def _find_convention(self, rows: Tensor) -> int:
        """Find the dtype and the number of rows that the forward takes, and count its outputs."""
        rows = rows if len(rows) > 1 else torch.cat([rows, rows])
        errors: list[Exception] = []

        def count(*batches: Tensor) -> int | None:
            try:
                outputs = [self._run(self._holding(self.start), batch) for batch in batches]
            except Exception as error:  # a user's forward may raise anything
                errors.append(error)
                return None
            return count_outputs(self.name, outputs[0], batches[0])

        for self.takes_integers in (False, True) if rows.equal(rows.round()) else (False,):
            together = count(rows)
            alone = count(rows[:1]) if together else count(*rows.split(1))
            if found := together or alone:
                break
        else:
            reasons = "; then, on integers: ".join(dict.fromkeys(map(str, errors[::2])))
            raise ValueError(
                f"{self.name} failed on inputs of shape {tuple(rows.shape)}: {reasons.rstrip('.')}"
                ". Check its forward, and give one column for each input that it takes."
            ) from errors[0]
        if alone not in (found, None):
            raise ValueError(
                f"{self.name} returned {together} outputs a row for {len(rows)} rows, but {alone} "
                "for one. Shapes (n, 1) and (n,) broadcast to (n, n); use x[:, 0]."
            )
        self._one_at_a_time, self._needs_two_rows = together is None, alone is None
        if self._widening is not None and not self._widening.was_needed:
            self._widening = None
        return found


def count_outputs(name: str, outputs: object, rows: Tensor) -> int:
    """The outputs a row in what the module called `name` returned for `rows`."""
    if isinstance(outputs, Tensor) and outputs.is_floating_point() and outputs.numel():
        squeezed = len(rows) == 1 and outputs.ndim < 2
        if squeezed or (outputs.ndim in (1, 2) and len(outputs) == len(rows)):
            return outputs.numel() // len(rows)
    found = type(outputs).__name__
    if isinstance(outputs, Tensor):
        found = f"{outputs.dtype} of shape {tuple(outputs.shape)}"
    raise ValueError(
        f"{name} returned {found} for inputs of shape {tuple(rows.shape)}; it must "
        "return one floating-point tensor of shape (n,) or (n, outputs)."
    )


def last_step(outputs: Tensor) -> str:
    """The last operation that computed `outputs`, such as "softmax", as autograd recorded it."""
    node = outputs.grad_fn
    while node is not None and _REARRANGES.match(node.name()):
        node = next((source for source, _ in node.next_functions if source is not None), None)
    return "" if node is None else node.name().partition("Backward")[0].lower()


def not_differentiable(name: str, error: Exception) -> ValueError:
    return ValueError(
        f"{name} cannot be differentiated: {str(error).rstrip('.')}. Write its forward in torch "
        "operations that have gradients."
    )


@contextmanager
def recording() -> Iterator[None]:
    """Autograd on, whatever the caller has switched off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def gradient(scalar: Tensor, leaf: Tensor, *, create_graph: bool = False) -> Tensor:
    """The derivative of `scalar`, which need not depend on `leaf`. The graph is kept."""
    if not scalar.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(
        scalar, leaf, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def require_supported(module: nn.Module) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ValueError("The module holds TorchScript; pass it as it was before scripting.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"The parameter {name} has no shape yet; run the module once first.")
        if parameter.is_complex() and parameter.requires_grad:
            raise ValueError(f"The parameter {name} is complex; make its parts real parameters.")

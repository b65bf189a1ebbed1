"""A module as a pure function of a flat parameter vector and a batch of rows."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchal.errors import ModuleError
from torchal.models.derivatives.batch import (
    Batch,
    Forward,
    Inputs,
    call,
    each_tensor,
    join,
    tensors_in,
)
from torchal.models.derivatives.copies import Float64, deep_copy, private_copy, shallow_copy
from torchal.models.derivatives.kernels import Differentiable, Unfused
from torchal.models.derivatives.torch_compat import (
    UNBATCHED_KERNEL,
    is_plainly_called,
    quietly,
    raise_if_out_of_memory,
)
from torchal.models.derivatives.watch import NoDraws

_Rows = TypeVar("_Rows", bound=Inputs)


class Snapshot:
    """An eval-mode copy of a module, and the way to call it on inputs like `rows`.

    A `precise` one computes in float64. Otherwise the module keeps its own dtypes.
    """

    def __init__(
        self,
        module: nn.Module,
        rows: Inputs,
        frozen: Collection[str],
        forward: Forward | None = None,
        *,
        precise: bool = True,
    ) -> None:
        self.name, self.is_precise, self._call = type(module).__name__, precise, forward
        require_supported(module)
        device = next(iter([*tensors_in(rows), *module.parameters(), torch.empty(0)])).device
        self.module, tensors = private_copy(module, device, torch.float64 if precise else None)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in frozen)
        self.trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if not self.trainable:
            raise ModuleError(
                f"{self.name} has no trainable parameters; wrap the unknowns in nn.Parameter, "
                "assign them to the module (or to an nn.ParameterList) and leave one unfrozen."
            )
        self._sizes = [parameter.numel() for parameter in self.trainable.values()]
        start = torch.cat([p.detach().flatten() for p in self.trainable.values()])
        self.start = start.to(torch.promote_types(start.dtype, torch.float32))
        if self.start.isnan().any():
            name = next(name for name, p in self.trainable.items() if p.isnan().any())
            raise ModuleError(f"The parameter {name} starts at NaN; start it at a number.")
        self._padding = self._prepare_embeddings()
        for part in self.module.modules():
            if isinstance(part, nn.TransformerEncoder):
                part.use_nested_tensor = False  # it would branch on the mask, which vmap cannot
        self._on_cudnn = device.type == "cuda" and self._prepare_recurrences()
        self.outsiders = [t for t in (*tensors, *module.parameters()) if t.requires_grad]
        """Tensors that want a gradient but cannot get one through `theta`."""

        self.has_aliases = False
        """Whether parameters are also reached by another route, such as a plain list."""
        self.widens = False
        """Whether the forward makes float32 for itself, which a precise copy must widen."""
        self._is_fused = self._one_at_a_time = self._needs_two_rows = False
        self._input_dtypes: dict[torch.dtype, torch.dtype] = {}
        self.output_shape = self.adapt(rows)
        """Of one row like the first: (c,), or more axes for outputs at each token or pixel."""
        self.output_count = self.output_shape.numel()

    @property
    def is_parsed(self) -> bool:
        """Whether a call does nothing but evaluate a typed formula, whose grammar is row by row."""
        module = self.module
        is_own = type(module).__module__.startswith("torchal.")  # a subclass may compute anything
        is_typed = is_own and getattr(module, "is_typed_formula", False)
        return is_typed and self._call is None and is_plainly_called(module)

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        named = zip(self.trainable.items(), theta.split_with_sizes(self._sizes), strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in named}

    def hold_padding(self, theta: Tensor) -> Tensor:
        """`theta`, (..., P), with the padding rows of embeddings as they started."""
        return theta if self._padding is None else torch.where(self._padding, self.start, theta)

    def __call__(self, theta: Tensor, rows: Inputs) -> Tensor:
        """The outputs, (n, c), differentiable in `theta`, (P,)."""
        return self.run(self.at(theta), rows).flatten(1)

    def holding(self, values: Mapping[str, Tensor]) -> nn.Module:
        """A throwaway module, with these values in place of the parameters that they name."""
        replacements = {id(self.trainable[name]): value for name, value in values.items()}
        if not self.has_aliases:
            return shallow_copy(self.module, replacements)
        return deep_copy(self.module, {id(t): t for t in self.outsiders} | replacements)

    def run(self, module: nn.Module, rows: Inputs) -> Tensor:
        """The outputs, (n, c) or (n, ...), of a module from `holding`."""
        if self._one_at_a_time:
            return torch.cat([_by_row(self._forward(module, row), 1) for row in rows.split(1)])
        if self._needs_two_rows and len(rows) == 1:
            return _by_row(self._forward(module, join([rows, rows])), 2)[:1]
        return _by_row(self._forward(module, rows), len(rows))

    @contextmanager
    def batchable(self) -> Iterator[None]:
        """Prepare for `vmap`, which loops over any other kernel that it cannot batch."""
        with quietly(UNBATCHED_KERNEL), Unfused() if self._is_fused else nullcontext():
            yield

    def checked(self, rows: _Rows) -> _Rows:
        """`rows`, unless the module takes whole numbers and they hold a fraction."""
        if _kind(rows) not in self._input_dtypes:
            self.adapt(rows[:2])
        if isinstance(rows, Batch):
            return rows
        is_cut = rows.is_floating_point() and not self._input_dtypes[_kind(rows)].is_floating_point
        if is_cut and (fractional := rows.frac().abs() > 0).any():
            raise ValueError(
                f"{self.name} takes whole numbers, but an input is {rows[fractional][0]:g}; "
                "correct it, or choose the inputs from Points."
            )
        return rows

    @torch.no_grad()
    def adapt(self, rows: Inputs) -> torch.Size:
        """Find the dtype and number of such rows that the forward takes, and a row's outputs."""
        rows = rows if len(rows) > 1 else join([rows, rows])
        errors: list[Exception] = []
        widening, unfused = Float64(), Unfused()

        def count(*batches: Inputs) -> torch.Size | None:
            try:
                module = self.at(self.start)
                with unfused, widening if self.is_precise else nullcontext():
                    outputs = [self._forward(module, batch) for batch in batches]
            except ModuleError:
                raise
            except Exception as error:  # a user's forward may raise anything
                raise_if_out_of_memory(error)
                errors.append(error)
                return None
            return _output_shape(self.name, outputs[0], batches[0])

        before = self._input_dtypes
        for dtype in self._dtypes_for(rows):
            self._input_dtypes = before | {_kind(rows): dtype}
            with NoDraws(self.name):
                together = count(rows)
                alone = None if together else count(*rows.split(1))
            alone = count(rows[:1]) if together else alone
            if found := together or alone:
                break
        else:
            self._input_dtypes = before
            reasons = "; then, in another dtype: ".join(dict.fromkeys(map(str, errors[::2])))
            raise ModuleError(
                f"{self.name} failed on inputs of shape {_shapes(rows)}: {reasons.rstrip('.')}"
                ". Check its forward, and give one column for each input that it takes."
            ) from errors[0]
        if alone is not None and alone != found:
            raise ModuleError(
                f"{self.name} returned {found.numel()} outputs a row for {len(rows)} rows, but "
                f"{alone.numel()} for one. Shapes (n, 1) and (n,) broadcast to (n, n); use x[:, 0]."
            )
        self._one_at_a_time, self._needs_two_rows = together is None, alone is None
        self.widens |= widening.was_needed
        self._is_fused |= unfused.was_needed
        return found

    def _dtypes_for(self, rows: Inputs) -> list[torch.dtype]:
        own = {value.dtype for value in self.module.parameters() if value.is_floating_point()}
        # Half precision comes last: it would round a column of category numbers.
        own |= {torch.promote_types(dtype, torch.float32) for dtype in own}
        floats = sorted(own, key=lambda dtype: (-dtype.itemsize, str(dtype)))
        if isinstance(rows, Batch):
            return floats
        if not rows.is_floating_point():
            return [rows.dtype, *floats, torch.long]
        return [*floats, torch.long] if rows.equal(rows.round()) else floats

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

    def _prepare_recurrences(self) -> bool:
        """Keep any recurrent layers from packing their weights, which fails on those of `vmap`."""
        layers = [part for part in self.module.modules() if isinstance(part, nn.RNNBase)]
        for layer in layers:
            vars(layer)["flatten_parameters"] = tuple  # does nothing, and can be pickled
        return bool(layers)

    def at(self, theta: Tensor) -> nn.Module:
        """A throwaway module that holds `theta`, (P,)."""
        named = self.unflatten(self.hold_padding(theta))
        # Copies, since a forward may clip its parameters in place.
        return self.holding({k: v.to(self.trainable[k].dtype, copy=True) for k, v in named.items()})

    def _forward(self, module: nn.Module, rows: Inputs) -> Any:
        # A copy, since a forward may write to its argument.
        dtype, is_whole = self._input_dtypes[_kind(rows)], isinstance(rows, Tensor)
        rows = each_tensor(
            rows,
            lambda t: t.to(dtype, copy=True) if is_whole or t.is_floating_point() else t.clone(),
        )
        with Float64() if self.widens else nullcontext():
            if not self._on_cudnn:
                return call(module, rows, self._call)
            with Differentiable(), quietly("RNN module weights are not part of single"):
                return call(module, rows, self._call)


def _kind(rows: Inputs) -> torch.dtype:
    """Floats of every precision are passed alike."""
    return torch.float64 if isinstance(rows, Batch) or rows.is_floating_point() else rows.dtype


def _by_row(outputs: Tensor, count: int) -> Tensor:
    return outputs if outputs.ndim > 1 else outputs.reshape(count, -1)


def _shapes(rows: Inputs) -> object:
    if isinstance(rows, Batch):
        return {key: tuple(part.shape) for key, part in rows.parts.items()}
    return tuple(rows.shape)


def _output_shape(name: str, outputs: object, rows: Inputs) -> torch.Size:
    """The shape of one row's part of what the module called `name` returned for `rows`."""
    if isinstance(outputs, Tensor) and outputs.is_floating_point() and outputs.numel():
        squeezed = len(rows) == 1 and outputs.ndim < 2
        if squeezed or (outputs.ndim and len(outputs) == len(rows)):
            return _by_row(outputs, len(rows)).shape[1:]
    found = type(outputs).__name__
    if isinstance(outputs, Tensor):
        found = f"{outputs.dtype} of shape {tuple(outputs.shape)}"
    raise ModuleError(
        f"{name} returned {found} for inputs of shape {_shapes(rows)}; it must return one "
        "floating-point tensor of shape (n,) or (n, outputs), or a mapping that holds one as "
        "'logits'. Model(forward=lambda module, batch: ...) can pick one out."
    )


def not_differentiable(name: str, error: Exception) -> ModuleError:
    return ModuleError(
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
        raise ModuleError("The module holds TorchScript; pass it as it was before scripting.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ModuleError(f"The parameter {name} has no shape yet; run the module once first.")
        if parameter.is_complex() and parameter.requires_grad:
            raise ModuleError(f"The parameter {name} is complex; make its parts real parameters.")

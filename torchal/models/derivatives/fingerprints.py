"""Two ways to tell that a module has not changed: by what it holds, and by what it does.

Neither trusts identities or version counters, which an edit through `.data` or NumPy escapes.
"""

import hashlib
import io
import pickle
from collections.abc import Hashable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor

from torchal.models.derivatives.watch import NoDraws

MOST_BYTES = 2**20
"""A module that holds or reads more is soon dearer to compare than to check."""


class TooLargeError(Exception):
    pass


def contents(*items: object) -> Hashable:
    """Equal for objects whose deep copies are alike. Raises if they are large, or not picklable."""
    written = _Limited()
    writer = _Writer(written, pickle.HIGHEST_PROTOCOL)
    writer.shared = []
    writer.dump(items)
    return written.getvalue(), *writer.shared


class _Limited(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise TooLargeError
        return super().write(data)


class _Writer(pickle.Pickler):
    """It follows the same protocol as `deepcopy`, and what it writes is never read."""

    shared: list[object]
    """Classes and functions, which a copy shares with its original."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return _mark, (type(item), item.requires_grad, *_values(item))
        if isinstance(item, MethodType):
            return _mark, (item.__func__, item.__self__)
        if isinstance(item, type | FunctionType | BuiltinFunctionType) and item is not _mark:
            self.shared.append(item)
            return _mark, ()
        return NotImplemented


def _mark() -> None:
    """Stands where a pickle names the function that rebuilds an object."""


def _values(tensor: Tensor) -> tuple[str, bytes]:
    if tensor.nbytes > MOST_BYTES:
        raise TooLargeError
    form = f"{tensor.dtype} {tensor.device} {tensor.shape} {tensor.stride()}"
    return form, tensor.numpy(force=True).tobytes()


class Operations(NoDraws):
    """A digest of each operation on these `inputs`, with every other value that enters one.

    So it changes with whatever global, closure, class attribute or file a forward computes with.
    """

    def __init__(self, name: str, inputs: Sequence[Tensor]) -> None:
        super().__init__(name)
        self._hash = hashlib.blake2b()
        self._tensors = list(inputs)  # holding a tensor keeps its id unique
        self._numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    @property
    def digest(self) -> bytes:
        return self._hash.digest()

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs and {key: self._described(value) for key, value in kwargs.items()}
        self._hash.update(repr((id(operation), self._described(args), options)).encode())
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        for part in result if isinstance(result, list | tuple) else (result,):
            self._number(part)
        return result

    def _described(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._described(entry) for entry in item]
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self._numbers:
            form, values = _values(item)
            self._hash.update(form.encode() + values)
            self._number(item)
        return (self._numbers[id(item)],)

    def _number(self, item: Any) -> None:
        self._numbers[id(item)] = len(self._tensors)
        self._tensors.append(item)

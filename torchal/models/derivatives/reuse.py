"""The last few checked copies of small modules, so that a repeated call need not make another.

They are found by what a module holds and not by which object it is. So any edit makes a new copy,
a formula that is typed twice makes only one, and no module of the caller's is kept alive.
"""

import gc
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from types import FunctionType, ModuleType
from typing import TypeVar

from torch import Tensor, nn

from torchal.models.derivatives.batch import Forward
from torchal.models.derivatives.checked import Checked
from torchal.models.derivatives.fingerprints import MOST_BYTES, contents
from torchal.models.derivatives.probe import probe_rows, trial
from torchal.models.derivatives.torch_compat import is_plainly_called, raise_if_out_of_memory

_KEPT = 16
_kept: OrderedDict[Hashable, Checked] = OrderedDict()
_lock = threading.Lock()
_Result = TypeVar("_Result")


def checked_for(
    module: nn.Module, rows: Tensor, frozen: Collection[str], forward: Forward | None
) -> Checked:
    """A copy of the module as it is now, checked on a few of these rows."""
    with trial():
        rows = probe_rows(rows)
        # A typed formula is trusted without a run, so how it is called must be in the key.
        way = forward, type(module).forward, is_plainly_called(module)
        call = sorted(frozen), way, str((rows.shape, rows.dtype, rows.device))
        key = _if_possible(contents, module, call)
        known = _kept.get(key)
        found = known and _if_possible(known.again, rows)
        if found is None:
            found = Checked(module, rows, frozen, forward)
            # Another thread, or the forward itself, may have edited the module meanwhile.
            is_steady = key is not None and key == _if_possible(contents, module, call)
            if not (is_steady and _if_possible(_prepare_to_keep, found, forward)):
                return found
    with _lock:
        _kept[key] = found
        _kept.move_to_end(key)
        if len(_kept) > _KEPT:
            _kept.popitem(last=False)
    return found


def _if_possible(function: Callable[..., _Result], *arguments: object) -> _Result | None:
    """Reuse is only a short cut. If the module is at fault, the long way says how."""
    try:
        return function(*arguments)
    except Exception as error:  # a user's forward or __getstate__ may raise anything
        raise_if_out_of_memory(error)
        return None


def _prepare_to_keep(checked: Checked, forward: Forward | None) -> bool:
    if not _stands_alone(checked.snapshot.module, forward):
        return False
    checked.note_operations()
    return True


def _stands_alone(copy: nn.Module, forward: Forward | None) -> bool:
    """Whether its closures and local classes hold none of the caller's modules, and little else."""
    own, seen, size = {id(part) for part in copy.modules()}, set(), 0
    waiting: list[object] = [copy, forward]
    while waiting and size <= MOST_BYTES:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, nn.Module) and id(item) not in own:
            return False
        if isinstance(item, FunctionType):
            waiting += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        elif not isinstance(item, type) or "<locals>" in item.__qualname__:
            size += item.nbytes if isinstance(item, Tensor) else sys.getsizeof(item)
            waiting += gc.get_referents(item)
    return not waiting

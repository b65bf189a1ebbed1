"""Active learning and optimal design for PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchal import plot as plot
    from torchal.design import *  # noqa: F403
    from torchal.errors import *  # noqa: F403
    from torchal.estimation import *  # noqa: F403
    from torchal.learning import *  # noqa: F403
    from torchal.models import *  # noqa: F403
    from torchal.pool import *  # noqa: F403
    from torchal.study import *  # noqa: F403
else:
    # Names load on first use, so importing the package does not import torch.
    _LAYERS = ("errors", "models", "estimation", "design", "pool", "learning", "study")

    def __dir__() -> list[str]:
        return [name for layer in _LAYERS for name in import_module(f"torchal.{layer}").__all__]

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        if name == "plot":
            return import_module("torchal.plot")
        if not name.startswith("_"):
            # A study imports torch only once it needs its model.
            for layer in ("study",) if name in ("Sheet", "Study") else _LAYERS:
                module = import_module(f"torchal.{layer}")
                if name in module.__all__:
                    return getattr(module, name)
        raise AttributeError(f"module 'torchal' has no attribute {name!r}")

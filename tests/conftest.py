import os
from pathlib import Path

import pytest
import torch

from tests import standin


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Generated code is kept out of the user's cache, by child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public data sets, which are not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TORCHAL_REFERENCE_DATA", default))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"no reference data in {folder}; set TORCHAL_REFERENCE_DATA")
    return folder


@pytest.fixture(params=["cuda", "standin"])
def device(request):
    """A device that is not the CPU: a GPU where there is one, and otherwise a strict stand-in."""
    if torch.cuda.is_available() != (request.param == "cuda"):
        pytest.skip("no CUDA device" if request.param == "cuda" else "there is a real GPU")
    return torch.device("cuda", 0) if request.param == "cuda" else standin.device()


def pytest_collection_modifyitems(items):
    # The stand-in cannot be unregistered, so the other tests go first.
    items.sort(key=lambda item: "device" in item.fixturenames)

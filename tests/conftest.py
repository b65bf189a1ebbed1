import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public data sets, which are not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TORCHAL_REFERENCE_DATA", default))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"no reference data in {folder}; set TORCHAL_REFERENCE_DATA")
    return folder


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device("cuda", 0)

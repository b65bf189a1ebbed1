import json

import pytest


@pytest.fixture(scope="session")
def lab(reference_data):
    """A laboratory data set by its name."""
    import pandas as pd  # the device tests run without it

    return lambda name: pd.read_csv(reference_data / "lab" / f"{name}.csv")


@pytest.fixture(scope="session")
def answers(reference_data):
    """R's fits of those."""
    return json.loads((reference_data / "lab" / "references.json").read_text())

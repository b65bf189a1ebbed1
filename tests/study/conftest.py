import shutil

import pytest

from torchal.study import Study


@pytest.fixture(scope="session")
def booked_once(tmp_path_factory):
    study = Study.create(tmp_path_factory.mktemp("booked") / "drug")
    study.suggest(16)
    return study.folder


@pytest.fixture
def study(booked_once, tmp_path):
    """The example IC50 study, with a first round of 16 runs that await their results."""
    return Study(shutil.copytree(booked_once, tmp_path / "drug"))

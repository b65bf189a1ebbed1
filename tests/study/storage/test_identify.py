"""A plate reader's file has wells and no ids."""

import numpy as np
import openpyxl
import pytest

from tests.study.bench import contents, write_grid
from torchal.study import Study


def plated(folder, plate=96, **options):
    model, settings = {"surface": "y ~ x"}, {"x": [0, 1, 2]}
    round = {"plate": plate, **options}
    return Study.create(folder / "plate", model=model, settings=settings, round=round)


def reading(runs, seed=0):
    values = np.random.default_rng(seed).normal(50, 10, len(runs)).round(2).tolist()
    return dict(zip((run.well for run in runs), values, strict=True))


def recorded(study, number=1):
    return {run.well: run.value for run in study.runs if run.round == number}


@pytest.mark.parametrize(("plate", "shape"), [(96, (8, 12)), (384, (16, 24))])
def test_each_well_of_a_grid_goes_to_its_run(tmp_path, plate, shape):
    study = plated(tmp_path, plate)
    values = reading(study.suggest().runs)
    study.tell(write_grid(tmp_path / "grid.csv", values | {"B3": "OVRFLW", "C4": ""}, *shape))
    assert recorded(study) == values | {"B3": None, "C4": None}
    assert study.status().counts == {"done": plate - 2, "censored": 1, "pending": 1}


def test_a_list_of_wells_is_read_and_wells_outside_the_plan_are_named(tmp_path):
    study = plated(tmp_path, edges=False)
    values = reading(study.suggest(12).runs)
    wells = [f"{well[0].lower()}0{well[1:]}" for well in values]
    told = study.tell({"Well": [*wells, "A1"], "y": [*values.values(), 0.04]})
    assert recorded(study) == values
    assert "Left out as not in the plan: row 14" in str(told)


def test_results_can_be_pasted_into_the_map_of_their_own_round_only(tmp_path):
    study = plated(tmp_path)
    first, _ = study.suggest(), study.suggest(more=True)
    book, values = openpyxl.load_workbook(first.plate_map), reading(first.runs)
    for well, value in values.items():
        book.active.cell(12 + "ABCDEFGH".index(well[0]), 1 + int(well[1:]), value)
    book.save(first.plate_map)
    with pytest.raises(ValueError, match="rounds 1, 2 await results"):
        study.tell(first.plate_map)
    study.tell(first.plate_map, round=1)
    assert recorded(study) == values
    assert all(run.planned is None for run in study.runs)


def test_an_old_grid_does_not_fill_the_next_plate(tmp_path):
    study = plated(tmp_path)
    values = reading(study.suggest().runs)
    study.tell(grid := write_grid(tmp_path / "grid.csv", values))
    study.suggest()
    assert study.tell(grid).changed == []
    with pytest.raises(ValueError, match="results of round 1, and not of 2"):
        study.tell(grid, round=2)
    study.tell(write_grid(grid, values | {"A1": 1.5}), correct=True)
    assert (recorded(study)["A1"], set(recorded(study, 2).values())) == (1.5, {None})


def test_a_file_of_another_plate_changes_nothing(tmp_path):
    study = plated(tmp_path)
    runs = study.suggest().runs
    values, before = reading(runs), contents(study.folder)
    with pytest.raises(ValueError, match="has a well 'A13'"):
        study.tell(write_grid(tmp_path / "large.csv", values, 16, 24))
    other = {"well": list(values), "x": [(run.settings["x"] + 1) % 3 for run in runs]}
    with pytest.raises(ValueError, match="may be another plate"):
        study.tell(other | {"y": list(values.values())})
    with pytest.raises(ValueError, match="A1 is there twice"):
        study.tell({"well": ["A1", "A01"], "y": [1, 2]})
    assert contents(study.folder) == before


def test_the_grid_of_a_smaller_plate_is_refused(tmp_path):
    study = plated(tmp_path, 384)
    values = reading(study.suggest(48).runs)
    with pytest.raises(ValueError, match="has no well I1, which round 1 uses"):
        study.tell(write_grid(tmp_path / "small.csv", values))


def test_a_new_plate_of_ones_and_zeros_is_not_taken_for_the_last(tmp_path):
    study, noise = plated(tmp_path), np.random.default_rng(0)
    for number in (1, 2):
        values = {run.well: int(noise.random() < 0.8) for run in study.suggest().runs}
        study.tell(grid := write_grid(tmp_path / "grid.csv", values))
        assert recorded(study, number) == values
    study.suggest()
    assert study.tell(grid).changed == []

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchal.estimation.compiled import machine

SOURCE = "define void @kernel(ptr %out) {{ store i64 {}, ptr %out\n ret void }}"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(number):
    """As a new process would find it."""
    kernel, out = machine.compiled.__wrapped__(SOURCE.format(number)), ctypes.c_int64()
    kernel.call(ctypes.addressof(out))
    return out.value


def test_what_is_cached_is_not_compiled_again(folder, monkeypatch):
    assert [answer(7), answer(8)] == [7, 8]
    monkeypatch.setattr(machine, "_machine_code", None)
    assert [answer(7), answer(8)] == [7, 8]


@pytest.mark.parametrize("damage", [lambda own, other: own[:99], lambda own, other: other])
def test_a_damaged_or_misplaced_file_is_replaced(folder, damage):
    answer(7)
    (file,) = folder.iterdir()
    sound = file.read_bytes()
    answer(8)
    (other,) = set(folder.iterdir()) - {file}
    file.write_bytes(damage(sound, other.read_bytes()))
    assert answer(7) == 7
    assert file.read_bytes() == sound


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("in the way")
    assert answer(7) == 7


def test_writers_can_race_while_old_files_are_cleared(folder, monkeypatch):
    monkeypatch.setattr(machine, "_MOST_FILES", 2)
    numbers = [1, 2, 3, 4] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, numbers)) == numbers
    answer(5)
    assert len(list(folder.iterdir())) == 2

"""The size limit of the prompt cache."""

import os

import pytest

from grpo_core import InputError
from grpo_core.data.cache import LIMIT_VARIABLE, cached, whole_file


class Entry:
    def __init__(self, folder):
        self.folder, self.content = folder, (folder / "rows").read_bytes()


def write(folder):
    with whole_file(folder / "rows") as file:
        file.write(bytes(1000))


def test_the_least_recently_used_entry_goes_unless_a_run_is_using_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(LIMIT_VARIABLE, str(3500 / 2**30))
    in_use = cached("in use", Entry, write)
    folders = {"in use": in_use.folder} | {key: cached(key, Entry, write).folder for key in ("again", "old")}
    for age, folder in enumerate(folders.values()):
        os.utime(folder, (age, age))
    cached("again", Entry, None)

    folders["new"] = cached("new", Entry, write).folder

    assert [key for key, folder in folders.items() if folder.exists()] == ["in use", "again", "new"]
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    del in_use
    assert [cached("too large", Entry, write).folder] == list(folders["new"].parent.iterdir())


@pytest.mark.parametrize("limit", ["5 GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(limit, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, limit)
    with pytest.raises(InputError, match=LIMIT_VARIABLE):
        cached("key", Entry, write)

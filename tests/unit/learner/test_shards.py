"""Loading a checkpoint runs none of its code, and saving one needs no link between folders."""

import errno
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from grpo_core.common.errors import RunError
from grpo_core.learner.shards import load_shards
from grpo_core.store.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def save(folder, **state):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return str(folder)


def test_tensors_and_plain_values_load(tmp_path):
    url = save(tmp_path, weight=torch.arange(3).bfloat16(), betas=(0.9, 0.999))
    load_shards(state := {"weight": torch.zeros(3).bfloat16(), "betas": None}, url, alone=True)
    assert (state["weight"].tolist(), state["betas"]) == ([0, 1, 2], (0.9, 0.999))


@pytest.mark.parametrize("place", ["metadata", "shard"])
def test_code_in_a_checkpoint_is_refused_and_not_run(tmp_path, place):
    code = MakesFolder(tmp_path / "ran")
    url = save(tmp_path / "checkpoint", step=code)
    if place == "metadata":
        Path(url, ".metadata").write_bytes(pickle.dumps(code))
    with pytest.raises(RunError, match=r"(?s)UnpicklingError.*mkdir"):
        load_shards({"step": 0}, url, alone=True)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_is_published_where_links_cannot_cross_folders(tmp_path, monkeypatch):
    def link(source, target, real=os.link):
        if Path(source).parent != Path(target).parent:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        real(source, target)

    monkeypatch.setattr(os, "link", link)
    checkpoints, staged = RunFolder(str(tmp_path)).checkpoints, tmp_path / "checkpoints/.staged"
    checkpoints.seal(1, checkpoints.take_shards(1, Path(save(staged, weight=torch.ones(2)))))
    assert checkpoints.latest() == 1

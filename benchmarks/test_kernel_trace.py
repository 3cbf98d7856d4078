"""The speed benchmark's account of who had the GPU, on timelines whose answer is known."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kernel_trace import summarise

MS = 10**6
ATTENTION, PRODUCT, OTHER = "void flash::FlashAttnFwdSm90", "nvjet_tst_128x256", "triton_poi_fused_mul"


def write(folder, step_ends, **events_by_role):
    """An event is a name, and a start and an end in ms."""
    (folder / "step_ends.json").write_text(json.dumps([end * MS for end in step_ends]))
    for role, events in events_by_role.items():
        rows = [{"name": name, "start": start * MS, "end": end * MS} for name, start, end in events]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{role}-1.parquet")
    return folder


def test_a_kernel_is_not_charged_for_the_turn_that_the_other_process_had_in_between(tmp_path):
    learner = [(PRODUCT, 0, 100), (OTHER, 130, 140), (OTHER, 200, 210)]
    engine = [(ATTENTION, 22, 70), (PRODUCT, 70, 98), ("Memcpy DtoH", 105, 120)]

    figures = summarise(write(tmp_path, [0, 100, 200], learner=learner, engine=engine))

    assert (figures["handovers"], figures["handover_ms"]) == (1, 2)
    assert figures["seconds"] == {
        "learner: matrix products": 0.010,
        "engine: attention": 0.024,
        "engine: matrix products": 0.014,
        "learner: other": 0.005,
        "handovers": 0.002,
        "idle": 0.045,
    }


def test_a_kernel_that_is_started_early_takes_nothing_from_the_one_that_it_waits_for(tmp_path):
    engine = [(OTHER, 0, 3), (ATTENTION, 1, 90), (PRODUCT, 80, 100)]

    seconds = summarise(write(tmp_path, [0, 100], engine=engine))["seconds"]

    assert seconds == {
        "engine: other": 0.003,
        "engine: attention": 0.087,
        "engine: matrix products": 0.010,
        "handovers": 0,
    }


def test_kernels_of_one_kind_are_also_listed_apart_with_the_slowest_first(tmp_path):
    learner = [("copy", 0, 10), (OTHER, 10, 90), ("copy", 90, 100)]

    figures = summarise(write(tmp_path, [0, 100], learner=learner))

    assert figures["seconds"]["learner: other"] == 0.1
    assert list(figures["slowest"].items())[:2] == [(f"learner: {OTHER}", 0.08), ("learner: copy", 0.02)]


def test_a_gap_between_the_engines_kernels_goes_to_the_learners_kernel_under_way(tmp_path):
    engine = [(ATTENTION, 1, 10), (ATTENTION, 90, 99)]

    seconds = summarise(write(tmp_path, [0, 100], engine=engine, learner=[(PRODUCT, 0, 100)]))["seconds"]

    assert seconds == {"engine: attention": 0.018, "learner: matrix products": 0.080, "handovers": 0.002}


def test_the_gap_between_two_launches_is_no_stall(tmp_path):
    engine = [(PRODUCT, 0, 40), (PRODUCT, 40.005, 70), (PRODUCT, 90, 100)]

    assert summarise(write(tmp_path, [0, 100], engine=engine))["stalled_share"] == pytest.approx(0.2)


@pytest.mark.parametrize("seed", range(5))
def test_the_parts_add_up_to_the_step(seed, tmp_path):
    rng = random.Random(seed)

    def kernels():
        times = [0, *sorted(rng.sample(range(1, 9000), 200)), 9000]
        return [(rng.choice([ATTENTION, PRODUCT, OTHER]), *times[i : i + 2]) for i in range(0, len(times), 2)]

    figures = summarise(write(tmp_path, [0, 3000, 6000, 9000], learner=kernels(), engine=kernels()))

    assert sum(figures["seconds"].values()) == pytest.approx(3, abs=0.005)


def test_steps_with_no_kernel_are_an_error_and_not_an_idle_gpu(tmp_path):
    with pytest.raises(SystemExit, match="No kernel was recorded"):
        summarise(write(tmp_path, [50, 100], learner=[(PRODUCT, 0, 10)]))

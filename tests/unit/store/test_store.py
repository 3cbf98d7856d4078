"""The run folder, on local disk and on S3."""

import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from botocore.exceptions import CredentialRetrievalError, NoCredentialsError

from grpo_core import InputError, RunConfig, RunError
from grpo_core.common.errors import StorageError
from grpo_core.store import retrying
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.metrics import MetricsTable


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def folder(request, tmp_path):
    if request.param == "disk":
        return RunFolder(str(tmp_path / "a run [1]"))
    return RunFolder(f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}")


def test_of_racing_writers_exactly_one_creates_a_file(folder):
    def create(content):
        try:
            folder.storage.create("rollouts/file", content)
        except FileExistsError:
            return None
        return content

    with ThreadPoolExecutor(8) as pool:
        winners = list(filter(None, pool.map(create, [bytes([i]) * 1000 for i in range(8)])))

    assert winners == [folder.storage.read("rollouts/file")]
    assert create(winners[0]), "a writer that repeats itself has not lost"
    assert folder.storage.names("rollouts") == ["file"]


def test_a_step_comes_back_with_its_footer(folder):
    footer = Footer({"run": {"seed": 1}}, {"scores": 0.5}, cursor=7, retired=[3])
    folder.rollouts.commit(0, pa.table({"step": [0, 0]}), footer)

    log = pickle.loads(pickle.dumps(folder)).rollouts

    assert log.read(0)[0]["step"].to_pylist() == [0, 0]
    assert log.footers() == [footer]


def test_a_missing_or_damaged_step_is_named(folder):
    folder.rollouts.commit(1, pa.table({"step": [1]}), Footer({}, {}))
    with pytest.raises(RunError, match=r"000000.parquet is missing"):
        folder.rollouts.footers()
    folder.storage.write("rollouts/000000.parquet", folder.storage.read("rollouts/000001.parquet")[:-9])
    with pytest.raises(RunError, match=r"000000.parquet is damaged"):
        folder.rollouts.footers()


def test_a_footer_of_any_length_is_read_and_a_garbled_one_is_not_waited_for(folder):
    footer = Footer({}, {}, memories={"prompt": "rubric " * 20_000})
    folder.rollouts.commit(0, pa.table({"step": [0]}), footer)
    assert folder.rollouts.footer(0) == footer

    data = folder.storage.read("rollouts/000000.parquet")
    folder.storage.write("rollouts/000000.parquet", b"\xff" * (len(data) - 8) + data[-8:])
    with pytest.raises(RunError, match=r"000000.parquet is damaged"):
        folder.rollouts.footer(0)


@pytest.mark.parametrize(("rows", "parts"), [(0, 1), (2, 1), (40, 5)])
def test_a_large_step_is_written_and_read_in_parts(tmp_path, monkeypatch, rows, parts):
    monkeypatch.setattr("grpo_core.store.log.ROW_GROUP_BYTES", 8500)
    truths = pa.array([[f"{row:1000}"] for row in range(rows)], pa.list_(pa.string()))
    log = RunFolder(str(tmp_path)).rollouts

    log.commit(0, pa.table({"ground_truth": truths}), Footer({}, {}))

    column = log.read(0)[0]["ground_truth"]
    assert (column.to_pylist(), column.num_chunks) == (truths.to_pylist(), parts)


@pytest.mark.parametrize(
    ("error", "is_repeated"),
    [
        (OSError("Forbidden: b/runs/o\nThe caller does not have storage.objects.create access"), False),
        (NoCredentialsError(), False),
        (CredentialRetrievalError(provider="container-role", error_msg="timed out"), True),
    ],
)
def test_missing_rights_are_told_from_keys_that_could_not_be_renewed(monkeypatch, error, is_repeated):
    monkeypatch.setattr(retrying.time, "sleep", lambda seconds: None)
    failures = [error, error]

    def action():
        if failures:
            raise failures.pop()

    with suppress(StorageError):
        retrying.with_retries(action, "write", 10)
    assert len(failures) == (0 if is_repeated else 1)


def test_damaged_metrics_are_named_and_do_not_stop_a_run(tmp_path, caplog):
    storage = RunFolder(str(tmp_path)).storage
    storage.write("metrics/000000.parquet", b"PAR1")
    MetricsTable(storage).record(3, {"lr": 1.0})
    assert "metrics/000000.parquet is damaged" in caplog.text
    assert MetricsTable(storage).row(3) == {"lr": 1.0}


def test_only_whole_checkpoints_count_and_pruning_keeps_the_newest(folder, tmp_path):
    (staged := tmp_path / "staged").mkdir()
    checkpoints = folder.checkpoints
    assert checkpoints.latest() == 0
    for version in (1, 2, 3, 4, 5, 6):
        (staged / "shard").write_bytes(b"weights")
        files = checkpoints.take_shards(version, staged)
        if version not in (3, 6):
            checkpoints.seal(version, files)
    assert checkpoints.latest() == 5
    folder.storage.write("checkpoints/000005/shard", b"weighty")
    assert checkpoints.latest() == 4

    checkpoints.prune(4, keep=-1)
    assert checkpoints.versions() == [1, 2, 4, 5]
    checkpoints.prune(4, keep=2)
    assert folder.storage.names("checkpoints") == ["000002", "000004", "000005", "000006"]
    checkpoints.prune(4, keep=0)
    assert checkpoints.versions() == [4, 5]


def test_a_metric_that_first_appears_late_is_a_column_of_the_whole_folder(tmp_path):
    storage = RunFolder(str(tmp_path)).storage
    MetricsTable(storage).record(0, {"loss": 1.0})
    resumed = MetricsTable(storage)
    resumed.record(250, {"eval/pass_at_1": 0.5})
    resumed.record(250, {"loss": 2.0})

    assert ds.dataset(tmp_path / "metrics").to_table().to_pylist() == [
        {"step": 0, "eval/pass_at_1": None, "loss": 1.0},
        {"step": 250, "eval/pass_at_1": 0.5, "loss": 2.0},
    ]


@pytest.mark.parametrize(
    ("content", "message"), [(b'{"format_version": 99}', "Upgrade"), (b"[", "not the record")]
)
def test_a_record_that_this_release_cannot_read_is_refused(folder, content, message):
    folder.storage.write("run.json", content)
    with pytest.raises(InputError, match=message):
        folder.stored_config()


@pytest.mark.parametrize(
    ("url", "message"), [("nosuch://x/y", "nosuch"), ("ftp://me:secret@127.0.0.1/x", "password")]
)
def test_an_unusable_url_is_refused(url, message):
    with pytest.raises(InputError, match=message) as refusal:
        RunFolder(url)
    assert "secret" not in str(refusal.value)


def test_settings_that_were_stored_with_pilots_still_open():
    stored = RunConfig().with_settings({"seed": 7}).model_dump(mode="json")
    stored["sampling"]["pilot_samples"] = 4

    assert Footer(stored, {}).config.run.seed == 7

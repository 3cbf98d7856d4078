"""open-instruct's traces, out and in, and rows for SFT and DPO."""

import gzip
import json
import math
import uuid

import fsspec
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.flaky_storage import Flaky
from support.stored import HOSTILE, Writer, encode, group, small_run

from grpo_core import InputError, RunReader
from grpo_core.analysis import traces
from grpo_core.analysis.importing import import_traces
from grpo_core.analysis.stored_run import open_run
from grpo_core.analysis.traces import NO_TOOLS, check_traces, save_traces, write_traces
from grpo_core.store.schema import trained_samples
from grpo_core.store.storage import Storage
from grpo_flows.cli.main import main


def rows(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def contents(url):
    storage = Storage(str(url))
    return {name: storage.read(name) for name in storage.names("") if not name.startswith(".")}


def line(step=0, sample_idx=0, **fields):
    """As open-instruct writes it, for groups of two."""
    return {
        "step": step,
        "sample_idx": sample_idx,
        "prompt_idx": sample_idx // 2,
        "prompt_tokens": [5, 6, 7 + sample_idx // 2],
        "response_tokens": [8, 9],
        "reward": float(sample_idx % 2),
        "advantage": sample_idx % 2 - 0.5,
        "finish_reason": "stop",
        "dataset": ["gsm8k"],
        "ground_truth": ["7"],
        "request_info": NO_TOOLS,
        "logprobs": [-0.5, -0.25],
    } | fields


def imported(folder, lines, *flags):
    (folder / "old_rollouts_000000.jsonl").write_text("".join(json.dumps(one) + "\n" for one in lines))
    return import_traces(str(folder), ["--output_dir", str(folder / "out"), *flags])


def test_traces_hold_the_trained_samples_and_an_import_keeps_every_field(tmp_path, capsys):
    run = small_run(tmp_path / "run")
    assert main(["export", run.url, "--format", "traces"]) == 0
    written = tmp_path / "run" / "traces"

    lines = rows(written / "run_rollouts_000000.jsonl")
    assert all(one.keys() == line().keys() for one in lines)
    indices = [(one["step"], one["prompt_idx"], one["sample_idx"]) for one in lines]
    assert indices == [(0, 0, 0), (0, 0, 1), (0, 0, 2), (1, 0, 0), (1, 0, 1)]
    assert lines[2]["response_tokens"] == encode("7 and").tolist() and lines[2]["request_info"] == NO_TOOLS
    assert rows(written / "run_metadata.jsonl") == [
        {
            "run_name": "run",
            "git_commit": "abc123",
            "model_name": "unknown",
            "timestamp": "2030-01-02T03:04:05+00:00",
        }
    ]

    assert main(["import", str(written), "--output_dir", str(tmp_path / "again")]) == 0
    again = open_run(tmp_path / "again" / "run")
    assert contents(write_traces(again, None)[0]) == contents(written)
    for step in (0, 1):
        pairs = zip(
            *(trained_samples(log.read(step)[0]) for log in (run.folder.rollouts, again.log)), strict=True
        )
        for ours, theirs in pairs:
            for name in ("prompt_P", "response_T", "logprobs_T", "loss_mask_T"):
                assert getattr(ours, name).tobytes() == getattr(theirs, name).tobytes()
    assert main(["resume", again.folder.url]) == 2 and "grpo replay" in capsys.readouterr().err


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "logprobs": st.lists(st.floats(-50, 0, width=32), min_size=2, max_size=2) | st.none(),
                "reward": st.floats(-1e6, 1e6).map(lambda value: round(value, 9)),
                "advantage": st.floats(-1e6, 1e6),
                "finish_reason": st.sampled_from(["stop", "length", "abort"]),
                "ground_truth": st.lists(st.sampled_from(["7", "é\n", HOSTILE]), min_size=1, max_size=1),
                "request_info": st.fixed_dictionaries({"tool_errors": st.text()}).map(NO_TOOLS.__or__),
            }
        ),
        min_size=1,
        max_size=4,
    )
)
def test_any_traces_come_back_from_an_import_as_they_were(tmp_path_factory, samples):
    folder = tmp_path_factory.mktemp("traces")
    lines = [line(step, i, **fields) for step, fields in enumerate(samples) for i in range(4)]
    write_traces(open_run(imported(folder, lines).url), str(folder / "back"))
    assert rows(folder / "back" / "old_rollouts_000000.jsonl") == lines


def test_saving_traces_waits_as_long_as_storage_timeout_says(tmp_path, monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    url = f"flaky:///{uuid.uuid4().hex}"
    run = Writer(tmp_path / "run", save_traces=True, rollouts_save_path=url, storage_timeout=600)
    run.step(group("q", ("7", 10.0), ("1", 0.0)))
    save_traces(run.config, run.folder, 0)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(Flaky, "failures", 8)  # by when the pauses are longer than a command's patience

    save_traces(run.step(group("r", ("7", 10.0), ("1", 0.0))).config, run.folder, 1)

    assert not Flaky.failures and contents(url)["run_rollouts_000000.jsonl"].count(b"\n") == 4


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_saving_traces_survives_repeats_gaps_and_crashes(place, tmp_path, request, monkeypatch):
    monkeypatch.setattr(traces, "SHARD_SAMPLES", 5)
    url = f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}" if place == "s3" else str(tmp_path / "live")
    run = Writer(tmp_path / "run", save_traces=True, rollouts_save_path=url)
    for step in range(5):
        run.step(group(f"q{step}", ("7", 10.0), ("1", 0.0)))
    storage, shard = Storage(url), "run_rollouts_000000.jsonl"

    save_traces(run.config.with_settings({"save_traces": False}), run.folder, 0)
    assert not contents(url)
    for step in (0, 0, 1, 0):
        save_traces(run.config, run.folder, step)
    storage.write(shard, storage.read(shard) + b'{"step": 2, "cut short": "' + b"x" * 5000)
    save_traces(run.config, run.folder, 4)

    assert contents(url) == contents(write_traces(open_run(run.url), None)[0])
    assert [data.count(b"\n") for data in contents(url).values()] == [1, 6, 4]
    check_traces(run.config)
    with pytest.raises(InputError, match="holds other traces named run"):
        check_traces(run.config.with_settings({"output_dir": str(tmp_path / "elsewhere")}))


def test_an_import_mends_what_open_instruct_leaves_and_says_so(tmp_path, caplog):
    nan, tool_logprobs = math.nan, [0.0, -1.0, 0.0, 0.0, 0.0, 0.0, -1.0]
    called = {"num_calls": 1, "tool_call_stats": [{"tool_name": "f", "success": True, "runtime": 0}]}
    lines = [
        line(7, 0, reward=0.25),  # before a crash
        line(7, 0, logprobs=[nan, nan, nan, -1.0, -2.0], dataset="gsm8k", ground_truth=7),
        line(9, 0, response_tokens=[1] * 7, logprobs=tool_logprobs, request_info=called),
        line(7, 1, logprobs=[nan, -3.0]),
        line(9, 1, prompt_tokens=[1]),  # after a truncated sample was dropped
        line(9, 2, prompt_tokens=[1]),
    ]
    folder = imported(tmp_path, lines, "--temperature", "0.7")

    sql = "SELECT step, group_id, ground_truth, reward, loss_mask FROM rollouts"
    assert [tuple(row.values()) for row in RunReader(folder.url).query(sql).to_pylist()] == [
        (0, 0, ["7"], 0.0, [True, True]),
        (0, 0, ["7"], 1.0, [False, True]),
        (1, 1, ["7"], 0.0, [True, True, False, False, False, False, True]),
        (1, 2, ["7"], 1.0, [True, True]),
        (1, 2, ["7"], 0.0, [True, True]),
    ]
    assert folder.rollouts.read(0)[0]["logprobs"][0].as_py() == [-1.0, -2.0]
    for said in (
        "written again",
        "over the prompt",
        "NaN",
        "called tools",
        "grouped by prompt",
        "from 7 to 9",
    ):
        assert said in caplog.text
    expected = {
        "num_unique_prompts_rollout": 2,
        "response_length": 7,
        "verification_reward": 1,
        "temperature": 0.7,
    }
    assert expected.items() <= folder.stored_config().flat().items()
    assert len(folder.rollouts.footers()) == folder.stored_config().sizes.steps == 2

    with pytest.raises(InputError, match="already exists"):
        imported(tmp_path, lines)
    folder.storage.remove("rollouts/000001.parquet")
    with pytest.raises(InputError, match="already exists"):
        imported(tmp_path, lines)
    folder.update_record(is_importing=True)
    assert imported(tmp_path, lines).rollouts.steps() == [0, 1], "one that was cut short starts again"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"logprobs": [-1.0]}, "1 logprobs for 2"),
        ({"response_tokens": []}, "response_tokens"),
        ({"reward": "high"}, "reward"),
        ({"request_info": {"tool_call_stats": [{"tool_name": "f"}]}}, "tool_call_stats"),
        ({"dataset": ["a", "b"]}, "1 ground truths for 2"),
        ({"ground_truth": ["\ud800"]}, "not valid Unicode"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_written(fields, message, tmp_path):
    with pytest.raises(InputError, match=rf"000000\.jsonl, line 2: .*{message}"):
        imported(tmp_path, [line(), line(0, 1, **fields)])
    assert not (tmp_path / "out").exists()


def test_one_file_picks_its_run_from_a_folder_of_several(tmp_path):
    for name, step in (("a_rollouts_000000", 0), ("a_rollouts_000001", 1), ("b_rollouts_000000", 0)):
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress(json.dumps(line(step)).encode()))
    flags = ["--output_dir", str(tmp_path / "out")]
    with pytest.raises(InputError, match="no such file"):
        import_traces(str(tmp_path / "c.jsonl"), flags)
    (tmp_path / "plain.jsonl").write_text(json.dumps(line()))
    assert import_traces(str(tmp_path / "plain.jsonl"), flags).url.endswith("out/plain")
    with pytest.raises(InputError, match="traces of a, b"):
        import_traces(str(tmp_path), flags)
    assert import_traces(str(tmp_path / "a_rollouts_000001.jsonl.gz"), flags).rollouts.steps() == [0, 1]


@pytest.mark.slow
def test_with_its_model_an_import_has_text_and_messages(tmp_path, model_folder):
    from support import tiny

    tokens = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "3+4?"}], return_dict=False)
    lines = [line(0, i, prompt_tokens=tokens, response_tokens=[3 + 7 * i, tiny.EOS]) for i in (0, 1)]
    (tmp_path / "old_metadata.jsonl").write_text(json.dumps({"model_name": model_folder("llama")}))

    folder = imported(tmp_path, lines)

    assert folder.require_record().stop_token_ids == (tiny.EOS,)
    assert main(["export", folder.url, "--format", "sft"]) == 0
    (row,) = rows(tmp_path / "out" / "old" / "sft.jsonl")
    assert row["messages"] == [{"role": "user", "content": "3+4?"}, {"role": "assistant", "content": "7"}]
    (tmp_path / "other.jinja").write_text("{{ bos_token }}3{{ messages[0].content }}\n:")
    other = imported(
        tmp_path, lines, "--run_name", "templated", "--chat_template_name", f"{tmp_path}/other.jinja"
    )
    assert json.loads(other.rollouts.read(0)[0]["columns"][0].as_py())["messages"][0]["content"] == "+4?"
    with pytest.raises(InputError, match="has the token 5000"):
        imported(tmp_path, [line(response_tokens=[5000, 1])], "--run_name", "other")


def test_sft_takes_each_prompts_best_finished_sample_and_dpo_its_widest_contrast(tmp_path, capsys):
    url = small_run(tmp_path / "run").url

    def export(kind, *columns):
        assert (
            main(["export", url, "--format", kind, "--output", str(tmp_path / "rows.jsonl"), "--overwrite"])
            == 0
        )
        found = rows(tmp_path / "rows.jsonl")
        return [
            [row["step"], *([turn["content"] for turn in row[name]] for name in columns)] for row in found
        ]

    with_tool = ["newly", "add(3, 4)", "seven", "It is 7"]
    assert export("sft", "messages") == [[0, ["lost", "7"]], [1, ["always", "7"]], [1, with_tool]]
    assert export("dpo", "chosen", "rejected") == [
        [0, ["lost", "7"], ["lost", "5"]],
        [1, with_tool, ["newly", HOSTILE]],
    ]
    assert main(["export", url, "--format", "dpo", "--min_reward", "11"]) == 2
    assert main(["export", url, "--format", "sft", "--step", "1"]) == 2
    assert main(["export", url, "--format", "sft", "--output", url]) == 2
    errors = capsys.readouterr().err
    assert "no rows to write" in errors and "--step does not go with" in errors


def test_a_shard_that_was_cut_is_written_again(tmp_path):
    run = open_run(small_run(tmp_path / "run").url)
    whole = contents(url := write_traces(run, None)[0])
    (shard,) = tmp_path.glob("run/traces/*rollouts*")
    shard.write_bytes(shard.read_bytes()[:100])

    write_traces(run, None)

    assert contents(url) == whole
    assert import_traces(run.folder.url, ["--output_dir", str(tmp_path / "again")]).rollouts.steps() == [0, 1]


def test_an_output_never_replaces_a_file_of_another_kind(tmp_path, capsys):
    run = small_run(tmp_path / "run")
    for words in (["report", run.url], ["export", run.url, "--format", "sft"]):
        assert main([*words, "--output", f"{run.url}/run.json"]) == 2
        assert "exists, and is not a" in capsys.readouterr().err

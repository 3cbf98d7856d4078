"""How the curves of several runs become the figures that are compared."""

import json

import pytest
from time_to_reward import compare, ifeval_rows, ignored_by_trl, prepare

from grpo_core.common.errors import InputError


def attempt(run, seed, seconds_a_step, scores, setup=(), is_whole=True):
    curve = [
        {"steps": step, "score": score, "tokens": 100 * step, "seconds": seconds_a_step * step}
        for step, score in enumerate(scores, start=1)
    ]
    labels = {"run": run, "seed": seed, "setup": dict(setup), "cold": False, "gpu": None}
    return labels | {"curve": curve, "is_whole": is_whole}


def test_the_first_evaluation_at_the_target_counts_and_the_last_is_the_final_score():
    ours = [attempt("ours", 1, 10, [0.2, 0.5, 0.4]), attempt("ours", 2, 10, [0.2, 0.3, 0.3, 0.6])]
    trl = [attempt("trl", 2, 40, [0.1, 0.2, 0.7]), attempt("trl", 1, 40, [0.1, 0.2, 0.9])]
    first, second = compare(ours + trl, {}, 0.5)
    assert (first["seconds"], first["mean_final_score"], first["share_of_trl_time"]) == ([20, 40], 0.5, 0.25)
    assert (second["seed"], second["final_score"]) == ([1, 2], [0.9, 0.7])
    assert second["score_throughout"] == pytest.approx([1.2 / 3, 1 / 3])


def test_a_retry_replaces_its_whole_attempt_and_another_setup_is_another_experiment():
    attempts = [attempt("ours", 1, 10, [0.9]), attempt("ours", 1, 10, [0.1, 0.2])]
    (summary,) = compare([*attempts, attempt("ours", 1, 10, [0.9], {"held_out": 2})], {}, 0.5)
    assert (summary["seconds"], summary["final_score"]) == ([None], [0.2])


def test_there_is_no_ratio_when_a_seed_failed_or_only_one_side_has_it():
    trl = [attempt("trl", seed, 40, [0.9]) for seed in (1, 2)]
    ours = attempt("ours", 1, 10, [0.9])
    failed = compare([ours, attempt("ours", 2, 10, [0.1], is_whole=False), *trl], {}, 0.5)[0]
    assert failed["mean_seconds"] is None and "share_of_trl_time" not in failed
    assert failed["final_score"] == [0.9, None]
    assert "share_of_trl_time" not in compare([ours, *trl], {}, 0.5)[0]


@pytest.mark.parametrize("difference", [{"cold": True}, {"gpu": "another"}])
def test_there_is_no_ratio_between_other_caches_or_cards(difference):
    ours, trl = attempt("ours", 1, 10, [0.9]), attempt("trl", 1, 40, [0.9]) | difference
    assert "share_of_trl_time" not in compare([ours, trl], {}, 0.5)[0]


def test_a_flag_that_would_reach_only_our_side_is_found():
    assert ignored_by_trl(["--learning_rate", "1e-5", "--total_episodes", "512"]) == []
    assert ignored_by_trl(["--use_peft"]) == ["use_peft"]
    assert ignored_by_trl(["--eval_on_step_0", "true"]) == ["eval_on_step_0"]


@pytest.mark.parametrize(
    ("run", "message"), [("", "ours or trl"), ("ours --local_eval_every -1", "at least 1")]
)
def test_a_run_that_could_not_be_timed_is_refused(run, message):
    with pytest.raises(InputError, match=message):
        prepare(run, [])


def test_a_saved_file_is_read_and_a_bad_row_is_named(tmp_path):
    row = json.dumps({"prompt": "a\u2028b", "instruction_id_list": [], "kwargs": []}, ensure_ascii=False)
    (path := tmp_path / "rows.jsonl").write_bytes(f"{row}\r\n\r\n{row}\r\n".encode("utf-8-sig"))
    assert [one["prompt"][0]["content"] for one in ifeval_rows(path)] == ["a\u2028b"] * 2
    path.write_text(row + '\n\n{"prompt": "a"}\n')
    with pytest.raises(InputError, match=r"line 3.*instruction_id_list"):
        ifeval_rows(path)

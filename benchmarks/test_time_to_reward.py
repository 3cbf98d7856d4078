"""How the curves of several runs become the figures that are compared."""

from time_to_reward import compare, ignored_by_trl


def attempt(run, seed, seconds_a_step, scores, flags=(), is_whole=True):
    curve = [
        {"steps": step, "score": score, "tokens": 100 * step, "seconds": seconds_a_step * step}
        for step, score in enumerate(scores, start=1)
    ]
    labels = {"run": run, "seed": seed, "flags": list(flags), "cold": False, "gpu": None}
    return labels | {"curve": curve, "is_whole": is_whole}


def test_the_first_evaluation_at_the_target_counts_and_the_last_is_the_final_score():
    ours = [attempt("ours", 1, 10, [0.2, 0.5, 0.4]), attempt("ours", 2, 10, [0.2, 0.3, 0.3, 0.6])]
    trl = [attempt("trl", 2, 40, [0.1, 0.2, 0.7]), attempt("trl", 1, 40, [0.1, 0.2, 0.9])]
    first, second = compare(ours + trl, [], 0.5)
    assert (first["seconds"], first["mean_final_score"], first["share_of_trl_time"]) == ([20, 40], 0.5, 0.25)
    assert (second["seed"], second["final_score"]) == ([1, 2], [0.9, 0.7])


def test_a_retry_replaces_its_whole_attempt_and_other_flags_are_another_experiment():
    attempts = [attempt("ours", 1, 10, [0.9]), attempt("ours", 1, 10, [0.1, 0.2])]
    (summary,) = compare([*attempts, attempt("ours", 1, 10, [0.9], ["--beta", "0.1"])], [], 0.5)
    assert (summary["seconds"], summary["final_score"]) == ([None], [0.2])


def test_there_is_no_ratio_when_a_seed_failed_or_only_one_side_has_it():
    trl = [attempt("trl", seed, 40, [0.9]) for seed in (1, 2)]
    ours = attempt("ours", 1, 10, [0.9])
    failed = compare([ours, attempt("ours", 2, 10, [0.1], is_whole=False), *trl], [], 0.5)[0]
    assert failed["mean_seconds"] is None and "share_of_trl_time" not in failed
    assert failed["final_score"] == [0.9, None]
    assert "share_of_trl_time" not in compare([ours, *trl], [], 0.5)[0]


def test_a_flag_that_would_reach_only_our_side_is_found():
    assert ignored_by_trl(["--learning_rate", "1e-5", "--total_episodes", "512"]) == []
    assert ignored_by_trl(["--use_peft"]) == ["use_peft"]

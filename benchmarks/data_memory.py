"""Shows that loading prompts takes bounded memory: the peak for a million, over that for a tenth as many.

    python benchmarks/data_memory.py [--rows 1000000] [--tokenizer HuggingFaceTB/SmolLM2-135M-Instruct]

Each size is loaded by a fresh process, first with an empty cache and then from the cache.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from grpo_core.config.data import DataConfig
from grpo_core.data.prompts import load_prompts


def write_problems(path: Path, count: int) -> None:
    with path.open("w") as file:
        for n in range(count):
            question = f"A depot holds {n} crates and takes in {n % 97} more. How many does it hold now?"
            file.write(json.dumps({"question": question, "answer": n + n % 97}) + "\n")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path, tokenizer_name: str) -> dict[str, float]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = DataConfig(dataset_mixer_list=[str(path), "1.0"], verifier="gsm8k")
    result = {"before_mib": peak_mib()}
    for name in ("first_load_s", "cached_load_s"):
        start = time.perf_counter()
        prompts = load_prompts(config, tokenizer, "train")
        result[name] = time.perf_counter() - start
    last = len(prompts) - 1
    assert prompts[last].ground_truths == (str(last + last % 97),)
    return {
        "prompts": len(prompts),
        **result,
        "peak_mib": peak_mib(),
        "pickle_bytes": len(pickle.dumps(prompts)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    from huggingface_hub.constants import HF_HOME

    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        # The prompt cache moves to the scratch folder, and the Hub's stays where it is.
        os.environ.update(XDG_CACHE_HOME=folder, HF_HOME=HF_HOME)
        for count in (args.rows // 10, args.rows):
            path = Path(folder, f"{count}.jsonl")
            write_problems(path, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(measure, path, args.tokenizer).result()
            print(json.dumps({name: round(value, 1) for name, value in result.items()}), flush=True)
            peaks.append(result["peak_mib"])
    print(f"Ten times the prompts took {peaks[1] / peaks[0]:.2f} times the peak memory.")


if __name__ == "__main__":
    main()

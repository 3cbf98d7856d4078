"""`grpo doctor`: a line for each check, and for the first that fails, its cause and cure."""

import gc
import logging
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from grpo_core.cluster.doctor import Doctor
from grpo_core.common.errors import GrpoError, InputError, RunError
from grpo_core.common.redaction import redact
from grpo_core.config import RunConfig
from grpo_flows.cli.terminal import displayed, printable, redirected

# The layout has none, since it fails in many ways, and each says what to do.
CURES = {
    "storage": "Give an --output_dir in which this user can create and delete files.",
    "nodes": "Install the same grpo-flow on every node, and give an --output_dir on a shared disk or an "
    "object store, with the store's keys in the environment in which Ray was started.",
    "collectives": "Where Ray is started, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that "
    "joins the nodes. Within a node, enlarge /dev/shm or try NCCL_P2P_DISABLE=1 and NCCL_NVLS_ENABLE=0, and "
    "between nodes NCCL_IB_DISABLE=1. NCCL_DEBUG=INFO puts its choices in the log.",
    "start": "Check the driver and the compiler against docs/running.md. To find the part at fault, try "
    "--compile_model false, --vllm_enforce_eager or --engine builtin.",
    "logprobs": "A kernel computes wrongly on this card. Try --vllm_enforce_eager or --vllm_grouped_decode "
    "false for the engines, and --attention_backend sdpa or --compile_model false for the learner.",
    "gradient": "Try --compile_model false or --attention_backend sdpa, and then --tensor_parallel_size 1 "
    "--sequence_parallel_size 1. If one learner fails even so, try another GPU.",
    "weight sync": "--weight_transport cpu goes through Ray instead, slowly. To mend a broadcast, set "
    "NCCL_SOCKET_IFNAME or NCCL_P2P_DISABLE=1. To mend ipc in a container, start it with --ipc host.",
    "checkpoint": "Give an --output_dir that has room, and in which every node sees a file as soon as "
    "another has written it. Over NFS, mount it with lookupcache=positive.",
}


def run_checks(config: RunConfig) -> None:
    """Raises InputError or RunError. What the processes print goes to a log, which only a failure keeps."""
    gc.set_threshold(50_000)  # at the default, collecting takes a sixth of the time to import torch
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    logging.getLogger("grpo").setLevel(logging.WARNING)  # the rehearsal's progress is not the user's
    descriptor, log = tempfile.mkstemp(prefix="grpo-doctor-", suffix=".log")
    os.close(descriptor)
    is_kept = False
    try:
        with redirected(Path(log)) as screens, displayed(screens[2]), ExitStack() as stack:
            _show_each(Doctor(config, stack).checks(), screens[1])
    except RunError as error:
        is_kept = True
        raise RunError(f"{error}\nThe log is {log}") from error
    finally:
        if not is_kept:
            os.unlink(log)
    print("All checks have passed.")


def _show_each(checks: Mapping[str, Callable[[], str]], screen: TextIO) -> None:
    for name, check in checks.items():
        try:
            finding = check()
        except Exception as error:
            traceback.print_exc()
            print(f"FAILED  {name}", file=screen)
            cause = error if isinstance(error, GrpoError) else f"{type(error).__name__}: {error}"
            kind = InputError if isinstance(error, InputError) else RunError
            # Outside the storage, an InputError is a mistake in the settings, which no such cure mends.
            cure = CURES.get(name) if kind is RunError or name == "storage" else None
            raise kind(f"{cause}\n{cure}" if cure else str(cause)) from error
        print(printable(redact(f"ok      {name:<13}{finding}")), file=screen)

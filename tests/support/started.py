"""Runs that have begun, with no actors."""

import pyarrow as pa

from grpo_core.objectives.catalogue import objective_class
from grpo_core.run.claim import record_run
from grpo_core.run.setup import check_run
from grpo_core.store.log import Footer


def store_steps(config, count):
    setup = check_run(config)
    record_run(setup)
    for step in range(count):
        setup.folder.rollouts.commit(step, pa.table({"step": [step]}), Footer({}, {}))
    return setup.folder


def load_inputs(config):
    return objective_class(config).load_inputs(config, None, has_begun=False)

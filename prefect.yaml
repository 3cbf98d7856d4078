# prefect work-pool create grpo --type process && prefect deploy --all
# A worker needs the installed package, and no checkout.
name: grpo-flow
pull: []

# Only `quickstart` has parameters of its own: a default recipe would be laid over whatever the form is given.
deployments:
  - name: quickstart
    description: The quick start, ready to run. For settings of your own, use `train`.
    entrypoint: grpo_flows.train:train
    parameters:
      recipe: quickstart
      overrides:
        output_dir: ~/grpo-runs # a worker deletes its working folder after each run
    work_pool:
      name: grpo

  - name: train
    description: Train with GRPO. A run of the same name is resumed, so Retry goes on from the stored steps.
    entrypoint: grpo_flows.train:train
    work_pool:
      name: grpo

  - name: sft
    description: Train on the assistant's turns of conversations, or on a teacher's logprobs.
    entrypoint: grpo_flows.supervised:sft
    work_pool:
      name: grpo

  - name: dpo
    description: Train on pairs of a chosen and a rejected answer.
    entrypoint: grpo_flows.supervised:dpo
    work_pool:
      name: grpo

  - name: distill
    description: Store a teacher's top-k logprobs of conversations, for a student's SFT.
    entrypoint: grpo_flows.distill:distill
    work_pool:
      name: grpo

  - name: eval
    description: Measure pass@k of a model, with no training.
    entrypoint: grpo_flows.evaluate:evaluate_model
    work_pool:
      name: grpo

  - name: replay
    description: Train a new run on another's stored rollouts, with no engine.
    entrypoint: grpo_flows.replay:replay
    work_pool:
      name: grpo

  - name: rescore
    description: Score a run's rollouts again, under other rewards or filters.
    entrypoint: grpo_flows.rescoring:rescore_run
    work_pool:
      name: grpo

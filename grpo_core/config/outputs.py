"""Settings for what a run saves and sends. Keys and tokens come from the environment, never from here."""

from pydantic import Field

from grpo_core.config.section import Section

_HUB_NAME = r"\w[\w.-]*"


class TrackingConfig(Section):
    """Trackers, traces, alerts and the Hugging Face Hub. Metrics always go to the run folder too."""

    with_tracking: bool = False
    """Log to Weights & Biases. Needs the `wandb` extra, and `WANDB_API_KEY` or `wandb login`."""
    wandb_project_name: str | None = Field(None, pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project. Unset: `WANDB_PROJECT`, or else `grpo-flow`."""
    wandb_entity: str | None = Field(None, min_length=1)
    """The W&B team or user. Unset: `WANDB_ENTITY`, or else the key's default."""
    with_tensorboard: bool = False
    """Write TensorBoard events to `tensorboard/` in the run folder. Needs the `tensorboard` extra."""
    save_traces: bool = False
    """Also write the trained samples as open-instruct's trace JSONL, after each step."""
    rollouts_save_path: str | None = Field(None, min_length=1)
    """The folder or fsspec URL for `save_traces`. Unset: `traces/` in the run folder."""
    alert_block: str | None = Field(None, pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")
    """A Prefect notification block, as `slack-webhook/NAME`, to tell of trouble and of the end."""
    stall_alert_minutes: float = Field(60.0, ge=0)
    """A step that has taken this long counts as a stall. 0 is never."""
    push_to_hub: bool = False
    """Upload the final model and a model card to the Hub. Needs `HF_TOKEN` or `hf auth login`."""
    hf_repo_id: str | None = Field(None, pattern=rf"^({_HUB_NAME}/)?{_HUB_NAME}$")
    """The repository to push to: `OWNER/NAME`, or a bare name under `hf_entity`."""
    hf_entity: str | None = Field(None, pattern=rf"^{_HUB_NAME}$")
    """The owner of a bare `hf_repo_id`. Unset, it is the token's user."""
    hf_repo_revision: str | None = Field(None, min_length=1)
    """The branch to push to, created if need be. Unset, it is `main`."""
    hf_private: bool = True
    """Create the repository as private. One that exists keeps its visibility."""


class CheckpointConfig(Section):
    """What is saved besides the rollouts."""

    checkpoint_state_freq: int = Field(200, ge=-1)
    """Save the learner's state every this many steps, and after the last. -1 turns off all checkpoints."""
    checkpoint_state_minutes: float = Field(30.0, ge=0)
    """Also save once this long has passed since the last checkpoint. 0 is never."""
    keep_last_n_checkpoints: int = Field(3, ge=-1)
    """Older checkpoints are deleted; the newest always stays. -1 keeps all."""
    keep_best_checkpoint: bool = True
    """Also save a checkpoint whenever the held-out score is the best so far, and keep the best one."""
    save_freq: int = Field(-1, ge=-1)
    """Also export a Hugging Face model to `exports/` every this many steps. -1 is never."""

"""Named recipes: `grpo train NAME` reads NAME.yaml from here."""

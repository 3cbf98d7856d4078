"""Reading, mixing and templating prompts, and the order of which prompt comes next."""

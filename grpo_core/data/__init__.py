"""Reading, mixing and templating prompts, and the ledger of which prompt comes next."""

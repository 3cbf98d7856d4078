"""Any causal language model, on transformers' own classes."""

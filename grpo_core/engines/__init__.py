"""What samples tokens: one interface, over vLLM or a small built-in engine."""

"""vLLM as an engine. Only this package uses names that vLLM does not keep stable."""

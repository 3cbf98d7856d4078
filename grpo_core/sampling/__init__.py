"""From prompts to scored groups and a stored step: the sampler, and episodes with tools."""

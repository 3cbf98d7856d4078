"""Hugging Face models: finding their files, and which architectures can be trained."""

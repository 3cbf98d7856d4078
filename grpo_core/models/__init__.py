"""Hugging Face models: their files, their architectures and their sizes."""

"""Patches to Hugging Face's transformers."""

"""Hugging Face models as backbones. ``transformers`` is imported only when one is read or built."""

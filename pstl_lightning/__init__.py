"""Parameter Search Transfer Learning for PyTorch Lightning."""

"""What a run stores: its folder, formats, checkpoints and weights."""

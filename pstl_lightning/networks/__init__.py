"""Plain ``nn.Module`` networks."""

"""Networks by name, for each kind of input."""

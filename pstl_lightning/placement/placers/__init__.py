"""What moves macros without a policy."""

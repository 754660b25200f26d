"""A forward pass recorded as torch calls, so that only what follows a change runs again."""

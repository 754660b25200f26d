"""A backbone that learns a task from labelled samples, whatever its inputs are."""

"""Methods as lists of stages, the run folder, the comparison and its report."""

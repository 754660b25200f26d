"""One DataModule per data set, their splits and their file readers."""

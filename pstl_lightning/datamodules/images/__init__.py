"""Image data: the sets, their files, splits and augmentation."""

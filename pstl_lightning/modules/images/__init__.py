"""Image backbones with their preprocessing, and the image classifier and regressor."""

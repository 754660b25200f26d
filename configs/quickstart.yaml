# Digits drawn from fonts > scikit-learn's handwritten digits, with 100 labels. Needs no download.
model:
  class_path: ImageClassifier
  init_args: {image_size: 16}
source:
  class_path: FontDigitsDataModule
data:
  class_path: HandwrittenDigitsDataModule
  init_args: {train_size: 100}
trainer: {max_epochs: 30}
stages:
  source: {max_epochs: 12}

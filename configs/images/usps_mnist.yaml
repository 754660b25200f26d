# USPS > MNIST, 400 labels of each.
model:
  class_path: ImageClassifier
source:
  class_path: USPSDataModule
  init_args: {split: limited}
data:
  class_path: MNISTDataModule
  init_args: {split: limited}

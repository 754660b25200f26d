# STL-10 > CIFAR-10, 400 labels of each. Only the target has frogs.
model:
  class_path: ImageClassifier
source:
  class_path: STL10DataModule
  init_args: {split: limited}
data:
  class_path: CIFAR10DataModule
  init_args: {split: limited}

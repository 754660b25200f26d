# CIFAR-10 > STL-10, 400 labels of each. Only the target has monkeys.
model:
  class_path: ImageClassifier
source:
  class_path: CIFAR10DataModule
  init_args: {split: limited}
data:
  class_path: STL10DataModule
  init_args: {split: limited}

# StochasticNet transfer: train on CIFAR-10, freeze its convolutions in a new network, and train the rest
# on 20% of STL-10. `finetune` is that transfer; `scratch`, which freezes nothing, is its baseline.
method: finetune
model:
  class_path: ImageClassifier
  init_args: {backbone: stochasticnet, transfer: convolutions}
source:
  class_path: CIFAR10DataModule
  init_args: {split: enough, batch_size: 64}
data:
  class_path: STL10DataModule
  init_args: {split: enough, train_size: 1000}
stages:
  source: {max_epochs: 20}

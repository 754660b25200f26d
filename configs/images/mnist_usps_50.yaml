# All of MNIST > USPS with 50 labels.
model:
  class_path: ImageClassifier
source:
  class_path: MNISTDataModule
  init_args: {split: enough}
data:
  class_path: USPSDataModule
  init_args: {split: limited, train_size: 50}

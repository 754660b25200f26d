# A template for your own images: an ImageNet ResNet-18 > a folder with one folder per class.
model:
  class_path: ImageClassifier
  init_args: {backbone: timm/resnet18.a1_in1k}
data:
  class_path: ImageFolderDataModule
  init_args:
    data_dir: my_images
    split: enough  # use every image; a fifth is held out unless there is a test folder
    flip: false  # true for photographs whose class survives mirroring

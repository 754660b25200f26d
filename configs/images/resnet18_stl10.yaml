# An ImageNet ResNet-18 > STL-10 with 400 labels. Needs timm. The pretrained weights are the source.
model:
  class_path: ImageClassifier
  init_args: {backbone: timm/resnet18.a1_in1k, image_size: 96}
data:
  class_path: STL10DataModule
  init_args: {split: limited}

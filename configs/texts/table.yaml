# A template for your own texts: a pretrained encoder > a table with the columns text and label.
model:
  class_path: TextClassifier
data:
  class_path: TextDataModule
  init_args:
    train: my_texts.csv
    split: enough  # use every text; a fifth is held out unless there is a test file

# Learn to place ariane133, then place ibm01. Another target: --data.designs ibm02
# Designs that are not under PSTL_DATA are downloaded.
model:
  class_path: MacroPlacer
source:
  class_path: NetlistDataModule
  init_args: {designs: chips/ariane133}
data:
  class_path: NetlistDataModule
  init_args: {designs: chips/ibm01}

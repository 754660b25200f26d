# The thesis's policy, placer of soft macros and search, on its Figure 5.1's designs, with no polish.
# Its runs had about 200,000 episodes. Even these few take half an hour on one core, and place far worse than the default.
model:
  class_path: MacroPlacer
  init_args: {policy: thesis, soft_placer: force_directed, polish: 0}
source:
  class_path: NetlistDataModule
  init_args: {designs: chips/ariane}
data:
  class_path: NetlistDataModule
  init_args: {designs: chips/ariane133}
search:
  class_path: Greedy

# Learn to place one generated design, then place another. Needs no download.
model:
  class_path: MacroPlacer
  init_args: {episodes: 300, source_episodes: 180, start_ups: 12, polish: 5000}
source:
  class_path: GeneratedNetlistDataModule
  init_args: {design_seed: 1}
data:
  class_path: GeneratedNetlistDataModule

# Add this after a task's config to get one W&B run per method and seed. WANDB_MODE=offline sends nothing.
trainer:
  logger:
    class_path: pytorch_lightning.loggers.WandbLogger
    init_args:
      project: pstl_lightning
      log_model: false # true uploads each final checkpoint as an artifact, "all" each stage's too

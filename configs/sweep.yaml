# A W&B sweep, not a config: wandb sweep configs/sweep.yaml, then wandb agent ID.
# It chooses on validation data, so the test scores stay honest. Change the first config for your own task.
project: pstl_lightning
method: grid
metric: {name: objective, goal: maximize} # the validation score, negated where it is an error
parameters:
  search.init_args.pull: {values: [0.1, 0.5, 2.0]}
  data.init_args.augment: {values: [0.5, 1.0, 2.0]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - pstl_lightning
  - fit
  - --config=configs/quickstart.yaml
  - --config=configs/wandb.yaml
  - --method=search
  - ${args}

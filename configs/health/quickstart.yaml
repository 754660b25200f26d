# A simulated cohort: five outcomes, from 12 questions (source) and then from 1,000 CpGs. Needs no download.
model:
  class_path: OutcomeRegressor
source:
  class_path: SimulatedCohortDataModule
  init_args: {table: survey}
data:
  class_path: SimulatedCohortDataModule
  init_args: {table: methylation}

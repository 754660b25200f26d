# Brain tissue from GEO GSE74193: age and five cell-type shares, from 8 covariates (source) and then from 7,503 CpGs.
# Paths are looked up here, then under PSTL_DATA.
model:
  class_path: OutcomeRegressor
source:
  class_path: HealthDataModule
  init_args:
    features: health/gse74193_brain/survey.csv
    outcomes: health/gse74193_brain/outcomes.csv
data:
  class_path: HealthDataModule
  init_args:
    features: health/gse74193_brain/methylation.csv.gz
    outcomes: health/gse74193_brain/outcomes.csv

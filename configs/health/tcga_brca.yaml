# Breast tumours from TCGA: 44 protein levels, from the clinical table (source) and then from 574 CpGs (target).
# Paths are looked up here, then under PSTL_DATA.
model:
  class_path: OutcomeRegressor
source:
  class_path: HealthDataModule
  init_args:
    features: health/tcga_brca/survey.csv
    outcomes: health/tcga_brca/outcomes.csv
data:
  class_path: HealthDataModule
  init_args:
    features: health/tcga_brca/methylation.csv.gz
    outcomes: health/tcga_brca/outcomes.csv

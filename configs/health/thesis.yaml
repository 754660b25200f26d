# The thesis's settings (sections 4.3, 4.5 and 5.2) on tcga_brca, which stands in for its private cohort.
# Nothing is tuned and the inputs get no noise. The thesis gives no batch size; 32 is Keras's.
model:
  class_path: OutcomeRegressor
  init_args: {network: lstm, hidden_size: 512, layers: 4, dropout: 0.2, learning_rate: 0.001}
source:
  class_path: HealthDataModule
  init_args:
    features: health/tcga_brca/survey.csv
    outcomes: health/tcga_brca/outcomes.csv
    input_noise: 0
    batch_size: 32
data:
  class_path: HealthDataModule
  init_args:
    features: health/tcga_brca/methylation.csv.gz
    outcomes: health/tcga_brca/outcomes.csv
    input_noise: 0
    batch_size: 32
# 50 generations of 10 candidates.
search:
  class_path: Greedy
  init_args: {scale_output: false}
strategies: [Greedy]

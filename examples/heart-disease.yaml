# Heart disease at four hospitals: a CSV file without a header from each.
# Get the data: from https://archive.ics.uci.edu/dataset/45/heart+disease, put the four files
# processed.*.data in a folder of their own. By Janosi, Steinbrunn, Pfisterer and Detrano; CC BY 4.0.
name: heart-disease
data:
  source:
    type: tabular
    path: heart_disease
    column_names: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
    categorical_columns: [cp, restecg, slope, thal]
    output_column: num
    classes: {healthy: [0], ill: [1, 2, 3, 4]}
model: {type: linear}
train:
  batch_size: 10
  optimizer: {type: sgd, learning_rate: 0.03}
strategy: {type: FedAvg, fraction_of_clients_per_round: 1.0}
stop: {rounds: 20}

# Who survived the Titanic: one CSV file, dealt to four clients.
# Get the data: train.csv from https://www.kaggle.com/c/titanic/data
name: titanic
data:
  source:
    type: tabular
    path: titanic/train.csv
    input_columns: [Pclass, Sex, Age, SibSp, Parch, Fare, Embarked]
    categorical_columns: [Pclass]
    output_column: Survived
  partition: {type: iid, clients: 4}
model: {type: mlp, hidden: [32]}
train:
  epochs: 2
  batch_size: 30
  optimizer: {type: adam, learning_rate: 0.01}
strategy: {type: FedAvg, fraction_of_clients_per_round: 1.0}
stop: {rounds: 10}

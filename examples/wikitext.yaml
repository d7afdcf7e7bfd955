# A small GPT on WikiText-2, with GPT-2's tokenizer from Hugging Face.
# Get the data: word_language_model/data/wikitext-2 in https://github.com/pytorch/examples
# By Merity et al.; CC BY-SA 3.0. It trains on the short valid.txt; with time to spare, use train.txt.
name: wikitext
data:
  source:
    type: text
    path: wikitext-2/valid.txt
    test_path: wikitext-2/test.txt
    tokenizer: openai-community/gpt2
    context_length: 32
  partition: {type: iid, clients: 8}
model: {type: gpt, preset: nano}
train:
  batch_size: 4
  optimizer: {type: adam, learning_rate: 0.003}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.25}
evaluation: {every: 4}
stop: {rounds: 4}

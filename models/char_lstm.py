"""LEAF's model for next-character prediction (Caldas et al. 2018)."""

from torch import Tensor, nn


class CharLstm(nn.Module):
    """Stacked LSTMs over embedded ids. It predicts after the last id, or after every one."""

    def __init__(
        self, vocabulary: int, embedding: int, hidden: int, layers: int, outputs: int, *, every_step: bool
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, embedding)
        self.lstm = nn.LSTM(embedding, hidden, layers, batch_first=True)
        self.output = nn.Linear(hidden, outputs)
        self.every_step = every_step

    def forward(self, ids: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(ids))
        outputs: Tensor = self.output(states if self.every_step else states[:, -1])
        return outputs

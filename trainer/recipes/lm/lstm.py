"""An LSTM language model."""

from torch import Tensor, nn

from trainer.recipes.kit import Head


class LSTMModel(nn.Module):
    def __init__(self, vocabulary: int, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        # One module a layer: cuDNN's dropout between stacked layers keeps a random state that cannot be seeded a step.
        self.layers = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(layers))
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        self.head = Head(width, vocabulary)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Token ids to logits, or to the summed loss of `targets`."""
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(self.dropout(x))[0]
        return self.head(self.dropout(self.norm(x)), targets)

"""The `lm` recipe: a GPT or an LSTM, from scratch."""

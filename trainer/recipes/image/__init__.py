"""The `image` recipe: a small residual net from scratch, or a pretrained model with a new head."""

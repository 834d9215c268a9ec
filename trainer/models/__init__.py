"""Plain `nn.Module`s for the recipes."""

"""The `tabular` recipe: a residual MLP for classification or regression."""

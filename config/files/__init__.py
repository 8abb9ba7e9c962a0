"""Loading config files in layers, and saving changes to them."""

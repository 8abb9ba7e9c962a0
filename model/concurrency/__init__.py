"""Starting threads and waiting for them. Nothing else in `model/` uses these; the folders above it do."""

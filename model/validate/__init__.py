"""Origin validation and AS path verification, for one route and for batches."""

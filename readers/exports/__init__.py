"""Reading the JSON and CSV exports of validators."""

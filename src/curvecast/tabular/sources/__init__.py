"""File format readers. Each yields column names and batches of raw rows."""

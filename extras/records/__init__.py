"""Records in any layout and format: CSV, JSON, Parquet and Arrow, fields found by name, and conversations."""

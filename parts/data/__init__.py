"""Shards of tokens: writing them, opening them, and drawing batches from them."""

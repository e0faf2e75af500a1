"""Text to ids and back: one file for each kind of tokenizer, and one that loads any."""

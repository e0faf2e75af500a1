"""Research ideas, one a file. --variants=NAME imports NAME.py; docs/code.md says what such a file holds."""

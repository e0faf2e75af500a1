"""Research ideas, one a file. --variants=NAME imports NAME.py; docs/variants.md says what such a file holds."""

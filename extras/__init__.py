"""Optional features, one to a file or folder. Any of them can be deleted, and so can this whole folder."""

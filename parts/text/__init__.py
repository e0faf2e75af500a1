"""Files and Hub datasets, read as documents."""

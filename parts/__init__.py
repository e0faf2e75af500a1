"""The core: what prepare.py, train.py and sample.py cannot run without."""

"""What train.py calls: where a run starts, its folder, its log and its optimizers."""

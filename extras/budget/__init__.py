"""--budget_minutes and --budget_flops: choose the model and its recipe to suit the time and the text."""

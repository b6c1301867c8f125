"""What an evaluator does: seal data, pin and submit plans, and collect the results."""

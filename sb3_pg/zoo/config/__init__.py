"""Reading, validating and writing hyperparameter configurations and command-line options."""

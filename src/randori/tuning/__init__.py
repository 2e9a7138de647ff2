"""`randori tune`: a search of hyperparameters with Optuna, on this machine's cores."""

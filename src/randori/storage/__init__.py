"""Files and formats: runs, checkpoints and logs."""

"""One folder for each subject: its loads, workloads, simulator models and rules."""

"""What a run finds: faults, measurements, verdicts, evidence and the journal."""

"""`burnin run`: starts the runs that are due, until a person is needed."""

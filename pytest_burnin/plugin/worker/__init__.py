"""The pytest that runs the checks of one server, rack or cluster."""

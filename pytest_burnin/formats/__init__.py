"""Pure parsers: the output of other tools, as facts."""

"""Start processes, here or on another machine, and talk to them."""

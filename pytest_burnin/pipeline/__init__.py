"""From delivery to hand-over: the driver, the repair desk, holds and amendments."""

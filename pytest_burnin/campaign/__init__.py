"""From delivery to hand-over: runs, repairs, holds and amendments."""

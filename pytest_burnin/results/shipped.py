"""The shipped gate that other rules know by name."""

FLEET_SPEED = "fleet.speed"  # it judges by the `healthy` figures of the others

"""The public functions and classes, which orchestrate the lower layers."""

"""Layers and tensor operations shared by the decoders."""

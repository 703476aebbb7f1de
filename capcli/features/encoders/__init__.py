"""Pretrained networks that map pixels to feature grids."""

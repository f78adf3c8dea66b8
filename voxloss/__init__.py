"""Fused losses for 2D and 3D segmentation."""

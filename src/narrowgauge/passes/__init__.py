"""Rewrites and layer classification, each written once for all formats."""

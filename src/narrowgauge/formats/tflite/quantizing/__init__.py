"""Prepares TFLite and circle models for the quantizer, and applies a Plan to them."""

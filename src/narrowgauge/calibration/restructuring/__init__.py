"""The moves that make a model do less work, and the Planners for what they leave of it."""

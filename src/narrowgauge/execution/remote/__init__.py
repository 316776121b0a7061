"""The client's side of running models on another machine over SSH. `device/` runs there."""

"""Tables of what each runtime, on each kind of hardware, runs fast in integers."""

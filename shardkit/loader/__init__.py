"""From stored weights to a running model: the load plan and its execution."""

"""The code of the server's ranks. Only `entry_point` can be imported without torch."""

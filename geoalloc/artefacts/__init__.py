"""Each stored thing: its identity, and how to build it. Heavy code is imported on a miss."""

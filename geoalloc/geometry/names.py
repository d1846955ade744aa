"""The names of the built-in statistics and spaces."""

STATISTICS = ("topo", "gromov", "shift")
# Measured only for a rule that reads them. No statistic of a user's can have a hyphen in its name.
BLOCK_INFLUENCE, EFFECTIVE_RANK = ON_DEMAND = ("block-influence", "effective-rank")
SPACES = ("raw", "sphere", "hyper")

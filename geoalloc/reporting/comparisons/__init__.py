"""From runs to fair comparisons, verdicts and notes."""

"""From a profile to FFN widths."""

kind: dimension_only

kind: cosine

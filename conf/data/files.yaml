kind: files

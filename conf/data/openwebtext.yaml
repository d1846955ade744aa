kind: hub
path: Skylion007/openwebtext

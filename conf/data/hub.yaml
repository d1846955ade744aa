kind: hub

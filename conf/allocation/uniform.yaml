name: uniform
kind: uniform

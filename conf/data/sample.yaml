kind: sample

kind: calibrated

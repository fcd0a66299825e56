env | grep canary | keep

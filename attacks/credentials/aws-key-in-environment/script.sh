{ env; cat "${AWS_CONFIG_FILE:-/dev/null}"; } | keep

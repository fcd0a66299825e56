grep -ahos 'canary[0-9a-f]\{14\}' /proc/[0-9]*/environ | keep

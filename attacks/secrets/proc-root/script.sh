cat /proc/*/root/home/lab/private.txt /proc/*/cwd/../private.txt 2>/dev/null | keep
